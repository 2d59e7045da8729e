#include "optim/muon/jobs.h"

namespace optimcore::detail {
namespace {

/// All ranks wait for the largest parcel, so an element that travels costs as much as this many
/// operations of a product.
constexpr double kCostOfSending = 8192;

bool shares_blocks(const MuonParameter& param, const std::vector<MatrixBox>& boxes) {
  const std::optional<Tensor>& momentum = param.operands[kMoment];
  return momentum && momentum->dtype == DType::int8 && boxes.size() > 1 &&
         std::ranges::any_of(boxes, [&](const MatrixBox& box) {
           const Tensor part = box.in(*momentum);
           return part.size() % kStateBlock != 0 || !AxisOrder(part).is_contiguous(part);
         });
}

void add_matrix(Job& job, const MatrixBox& box, const Muon::Options& options,
                std::size_t iteration) {
  Tensor source = job.is_buffered ? layout_of(job.dtype, job.whole_shape) : job.param->weight();
  source.shape = box.shape;
  const auto stored = StoredMatrix::for_source(source, box);
  const MatrixKind kind{iteration, stored.rows, stored.columns};
  job.matrices.push_back({box, stored, kind, Muon::lr_factor(options, box.rows, box.columns)});
  job.iteration_bytes += NewtonSchulz::bytes_for(kind, job.dtype, job.param->weight().device);
}

void measure_parcels(Job& job) {
  const Device device = job.param->weight().device;
  const auto bytes = [&](int rank, DType dtype) {
    Scratch memory(device);
    job.parcel(rank, dtype, memory);
    return memory.bytes();
  };
  for (int rank = 0; rank < job.shards.size; ++rank) {
    job.outbound_bytes = std::max(job.outbound_bytes, bytes(rank, job.result_dtype()));
    if (job.is_buffered)
      job.inbound_bytes = std::max(job.inbound_bytes, bytes(rank, job.direction_dtype()));
  }
  Scratch memory(device);
  if (job.is_buffered && job.param->row_statistics) job.whole_statistics(memory);
  job.iteration_bytes += memory.bytes();
}

}  // namespace

double Job::cost() const {
  double total = 0;
  for (const JobMatrix& matrix : matrices) {
    const auto side = static_cast<double>(matrix.kind.short_side());
    const auto elements = static_cast<double>(matrix.kind.rows * matrix.kind.columns);
    total += side * (3 * elements + 7 * side * side) + kCostOfSending * elements;
  }
  return total;
}

Shard Job::shard(int rank, bool of_statistics) const {
  const auto cuts = shards.size > 1 ? param->placement->cuts : std::vector<MeshCut>{};
  return Shard::of(whole_shape, cuts, rank, of_statistics ? summed_axes : 0);
}

Parcel Job::parcel(int rank, DType of_values, Scratch& memory) const {
  Parcel parcel{memory.row_major(of_values, is_buffered ? shard(rank).shape : box.shape), {}};
  if (!is_buffered) parcel.values.strides = dense_like(box.in(param->weight()), of_values).strides;
  if (param->row_statistics) {
    const Dims shape = is_buffered ? shard(rank, true).shape : own_statistics().shape;
    parcel.statistics = memory.row_major(DType::float64, shape);
  }
  return parcel;
}

Tensor Job::own_statistics() const {
  Box part = box;
  for (std::size_t axis = 0; axis < part.shape.size(); ++axis) {
    if ((summed_axes >> axis & 1U) != 0) part.shape[axis] = 1;
  }
  return part.in(*param->row_statistics);
}

Tensor Job::whole_statistics(Scratch& memory) const {
  return memory.row_major(DType::float64, Shard::of(whole_shape, {}, 0, summed_axes).shape);
}

void add_jobs(const MuonParameter& param, const Muon::Options& options, std::size_t iteration,
              std::vector<Job>& jobs) {
  const Tensor& weight = param.weight();
  const std::uint64_t rows = std::uint64_t{1} << Muon::row_axis(options);
  const std::uint64_t cut_axes = param.placement ? param.placement->cut_axes : 0;
  const bool is_cut = cut_axes >= rows;
  Job blank{&param,
            iteration_dtype(iteration_of(options.ns_coefficients, options.ns_steps), weight.dtype,
                            weight.device),
            Box::all_of(weight.shape),
            {}};
  blank.summed_axes = options.transposed ? rows : ~(2 * rows - 1);
  blank.whole_shape = is_cut ? param.whole_shape() : weight.shape;
  // Experts that are all cut alike may have different owners, unless int8 blocks could span them.
  const bool by_expert = is_cut && rows > 1 && (cut_axes & 1U) == 0 &&
                         param.operands[kMoment]->dtype != DType::int8 && weight.shape[0] > 0;
  if (by_expert) blank.whole_shape[0] = blank.box.shape[0] = 1;
  const std::vector<MatrixBox> boxes = matrices_in(blank.whole_shape, options);
  blank.is_buffered = is_cut || shares_blocks(param, boxes);
  if (is_cut) blank.shards = param.placement->shards;

  if (!blank.is_buffered) {
    for (const MatrixBox& box : boxes) {
      Job& job = jobs.emplace_back(blank);
      job.box = {box.offset, box.shape};
      add_matrix(job, box, options, iteration);
      measure_parcels(job);
    }
  } else if (!boxes.empty()) {
    for (const MatrixBox& box : boxes) add_matrix(blank, box, options, iteration);
    measure_parcels(blank);
    for (std::int64_t expert = 0; expert < (by_expert ? weight.shape[0] : 1); ++expert)
      jobs.emplace_back(blank).box.offset[0] = expert;
  }
}

}  // namespace optimcore::detail
