#include "optim/muon/schedule.h"

#include <map>

namespace optimcore::detail {
namespace {

/// A GPU needs many matrices at once to fill its last wave of tiles, and this leaves room for the
/// tables within 1 GiB. On the CPU one large product is work enough.
std::size_t scratch_budget(Device device) {
  return std::size_t{device.is_cuda() ? 1000U : 64U} << 20;
}

/// What must stay within one batch: a matrix, or a staged parameter with all of its matrices.
struct Job {
  DType dtype;
  std::optional<StagedParameter> staged;
  std::vector<ScheduledMatrix> matrices;
  std::size_t bytes = 0;

  /// In proportion to its arithmetic.
  double cost() const {
    double total = 0;
    for (const ScheduledMatrix& matrix : matrices) {
      const auto side = static_cast<double>(matrix.kind.short_side());
      total += side * (3.0 * matrix.kind.rows * matrix.kind.columns + 7 * side * side);
    }
    return total;
  }
};

bool is_cut_across_ranks(const MuonParameter& param, const Muon::Options& options) {
  return param.placement && param.placement->group.cut_axes >> Muon::row_axis(options) != 0;
}

bool shares_blocks(const MuonParameter& param, const std::vector<MatrixBox>& boxes) {
  const Tensor& momentum = *param.operands[kMoment];
  return momentum.dtype == DType::int8 && boxes.size() > 1 &&
         std::ranges::any_of(boxes, [&](const MatrixBox& box) {
           const Tensor part = box.in(momentum);
           return part.size() % kStateBlock != 0 || !AxisOrder(part).is_contiguous(part);
         });
}

void add_jobs(const MuonParameter& param, const Muon::Options& options, std::size_t iteration,
              std::vector<Job>& jobs) {
  const Tensor& weight = param.weight();
  const DType dtype = iteration_dtype(iteration_of(options.ns_coefficients, options.ns_steps),
                                      weight.dtype, weight.device);
  const bool is_cut = is_cut_across_ranks(param, options);
  const Dims& shape = is_cut ? param.whole_shape() : weight.shape;
  const std::vector<MatrixBox> boxes = matrices_in(shape, options);
  const bool is_staged = is_cut || shares_blocks(param, boxes);
  for (const MatrixBox& box : boxes) {
    if (!is_staged || box.first_output == 0) jobs.push_back({dtype, {}, {}});
    Tensor source = is_staged ? layout_of(dtype, shape) : weight;
    source.shape = box.shape;
    const auto stored = StoredMatrix::for_source(source, box);
    const MatrixKind kind{iteration, stored.rows, stored.columns};
    jobs.back().matrices.push_back({&param, {}, box, stored, kind});
    jobs.back().bytes += NewtonSchulz::bytes_for(kind, dtype, weight.device);
  }
  if (is_staged && !boxes.empty())
    jobs.back().staged = {&param, is_cut ? std::optional(0) : std::nullopt};
}

void add_to_batch(ScheduledBatch& batch, const Job& job, std::span<const Muon::Options> groups) {
  std::optional<std::size_t> staged;
  if (job.staged) {
    const MuonParameter& param = *job.staged->param;
    staged = batch.staged.size();
    batch.staged.push_back(*job.staged);
    Scratch scratch(param.weight().device);
    job.staged->take_scratch(groups[param.group], scratch);
    batch.bytes += scratch.bytes();
    if (!job.staged->is_ours()) return;
  }
  batch.bytes += job.bytes;
  for (const ScheduledMatrix& matrix : job.matrices)
    batch.matrices.emplace_back(matrix).staged = staged;
}

/// Shares out jobs among `ranks`, each to the one with the least work so far. A batch ends when a
/// rank's scratch is full.
void add_batches(std::vector<Job>& jobs, int ranks, std::span<const Muon::Options> groups,
                 std::vector<ScheduledBatch>& batches) {
  std::ranges::stable_sort(jobs, std::greater{}, [&](const Job& job) {
    return std::tuple(job.dtype, ranks > 1 ? job.cost() : 0, job.matrices[0].kind);
  });
  std::vector<double> work(ranks);
  std::vector<std::size_t> filled;
  for (Job& job : jobs) {
    const Tensor& weight = job.matrices[0].param->weight();
    const auto owner = static_cast<int>(std::ranges::min_element(work) - work.begin());
    work[owner] += job.cost();
    std::size_t bytes = job.bytes;
    if (job.staged) {
      // An owner has the whole direction, about as much in its own shards, and a buffer for each.
      const Dims& shape = ranks > 1 ? job.staged->param->whole_shape() : weight.shape;
      bytes += (ranks > 1 ? 4 : 1) * bytes_of(layout_of(compute_dtype(weight.dtype), shape));
      if (ranks > 1) job.staged->owner = owner;
    }
    if (filled.empty() || job.dtype != batches.back().dtype ||
        (filled[owner] > 0 && filled[owner] + bytes > scratch_budget(weight.device))) {
      batches.push_back({job.dtype});
      filled.assign(ranks, 0);
    }
    filled[owner] += bytes;
    add_to_batch(batches.back(), job, groups);
  }
}

}  // namespace

Staging StagedParameter::take_scratch(const Muon::Options& options, Scratch& scratch) const {
  const DType dtype = compute_dtype(param->weight().dtype);
  const Tensor local = scratch.row_major(dtype, param->weight().shape);
  if (!owner) return {local, local, param->row_statistics};
  Scratch nowhere(local.device);
  Scratch& for_whole = is_ours() ? scratch : nowhere;
  Staging staging{local, for_whole.row_major(dtype, param->whole_shape()), {}};
  if (param->row_statistics) {
    const SlotSpec spec = Muon::statistics(options)[0];
    staging.row_statistics =
        for_whole.row_major(DType::float64, *spec.shape(param->whole_shape(), spec.shape_argument));
  }
  return staging;
}

Schedule make_schedule(std::span<const MuonParameter> params,
                       std::span<const Muon::Options> groups) {
  Schedule schedule;
  std::vector<Job> jobs;
  for (const MuonParameter& param : params) {
    const Muon::Options& options = groups[param.group];
    const Iteration own = iteration_of(options.ns_coefficients, options.ns_steps);
    const std::size_t number =
        std::ranges::find(schedule.iterations, own) - schedule.iterations.begin();
    if (number == schedule.iterations.size()) schedule.iterations.push_back(own);
    add_jobs(param, options, number, jobs);
  }
  // Each group of ranks has batches of its own, in the order in which its parameters come.
  while (!jobs.empty()) {
    const auto group_of = [](const Job& job) {
      return job.staged && job.staged->owner ? job.staged->param->placement->group : ShardGroup{};
    };
    const ShardGroup group = group_of(jobs[0]);
    const auto others = std::ranges::stable_partition(
        jobs, [&](const Job& job) { return group_of(job).id == group.id; });
    std::vector<Job> chosen(std::move_iterator(jobs.begin()), std::move_iterator(others.begin()));
    jobs.erase(jobs.begin(), others.begin());
    add_batches(chosen, group.size, groups, schedule.batches);
  }
  for (ScheduledBatch& batch : schedule.batches)
    std::ranges::stable_sort(batch.matrices, {}, &ScheduledMatrix::kind);
  return schedule;
}

bool have_same_schedule(const Muon::Options& a, const Muon::Options& b) {
  const auto key = [](const Muon::Options& o) {
    return std::tie(o.ns_coefficients, o.ns_steps, o.adjust_lr_fn, o.batch_axes, o.split,
                    o.transposed);
  };
  return key(a) == key(b);
}

}  // namespace optimcore::detail
