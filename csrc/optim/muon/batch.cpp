#include "optim/muon/batch.h"

#include "grad/clip_kernels.h"
#include "grad/measuring.h"
#include "optim/rule_tables.h"

namespace optimcore::detail {
namespace {

/// Calls `use(type_identity<Policy>)`.
template <class Use>
void with_policy(bool is_compressed, Use use) {
  if (is_compressed) return use(std::type_identity<CompressedFor<Muon>>{});
  use(std::type_identity<FullPrecision>{});
}

/// The same memory, for a result.
Tensor as_dtype(const Tensor& direction, DType dtype) {
  return view(direction.data, dtype, direction.shape, direction.device);
}

/// A stack with a narrower dtype and the same strides in elements, at the start of its memory.
Tensor narrowed(Tensor stack, DType dtype) {
  for (std::int64_t& stride : stack.strides)
    stride = stride / size_of(stack.dtype) * size_of(dtype);
  stack.dtype = dtype;
  return stack;
}

MatrixBox all_of(const Tensor& tensor) {
  MatrixBox box{tensor.shape, tensor.shape, 0, 0, 0, 0};
  std::fill_n(box.offset.begin(), box.offset.size(), 0);
  return box;
}

std::ptrdiff_t distance(const Tensor& from, const Tensor& to) {
  return static_cast<char*>(to.data) - static_cast<char*>(from.data);
}

}  // namespace

void MuonBatch::Pieces::add(const MuonParameter& param, const MatrixBox& box,
                            const Tensor& direction, const Tensor& result, double lr_factor) {
  std::array<Tensor, kStepOperands<Muon>> parts;
  TensorList<kPieceOperands>::Operands operands{};
  for (int k = 0; k < kStepOperands<Muon>; ++k) {
    if (param.operands[k]) operands[k] = &(parts[k] = box.in(*param.operands[k]));
  }
  operands[kDirection] = &direction;
  operands[kResult] = &result;
  list.add(operands);

  const Tensor& momentum = *param.operands[kMoment];
  const Placement place{param.whole_shape(), box.offset};
  const ElementIndices indices = list_indices(parts[kWeight], &place, list.stride_table);
  const std::int64_t first_block =
      momentum.dtype == DType::int8 ? distance(momentum, parts[kMoment]) / kStateBlock : 0;
  pieces.push_back({param.entry, indices.first, indices.strides_at, first_block, lr_factor, {}});
  sources.emplace_back(&param, distance(*param.operands[kGrad], parts[kGrad]));
  has_compressed_momentum |= size_of(momentum.dtype) < 4;
  has_compressed_weights |= (size_of(param.weight().dtype) == 2 && operands[kMaster] == nullptr);
}

void MuonBatch::Pieces::add_staged(const MuonParameter& param, const Tensor& source,
                                   const Tensor& direction) {
  TensorList<kPieceOperands>::Operands operands = {&source, &source};
  operands[kDirection] = &direction;
  list.add(operands);
  pieces.push_back({param.entry, 0, 0, 0, 1, {}});
  sources.emplace_back(nullptr, 0);
}

void MuonBatch::Pieces::follow_scratch(std::ptrdiff_t bytes) {
  for (std::size_t i = 0; i < sources.size(); ++i) {
    for (int k = sources[i].first != nullptr ? kDirection : 0; k < kPieceOperands; ++k)
      shift(list.entries[i].data[k], bytes);
  }
}

void MuonBatch::Pieces::plan(Executor& executor) {
  if (pieces.empty()) return;
  for (std::size_t i = 0; i < sources.size(); ++i) {
    if (const auto [param, offset] = sources[i]; param != nullptr)
      list.entries[i].data[kGrad] = static_cast<char*>(param->operands[kGrad]->data) + offset;
  }
  executor.stage(on_device, pieces);
  with_policy(has_compressed_momentum, [&]<class Policy>(std::type_identity<Policy>) {
    executor.plan_map<WriteDirection<Policy>>(write, list);
  });
  with_policy(has_compressed_weights, [&]<class Policy>(std::type_identity<Policy>) {
    executor.plan_map<ApplyResult<Policy>>(
        apply, list, [&](std::size_t i) { return sources[i].first != nullptr; });
  });
}

PieceTables MuonBatch::Pieces::tables(const PrepareStep<Muon>& prepared) const {
  return {on_device,
          write.stride_table,
          prepared.params,
          prepared.groups.options,
          prepared.coefficients,
          prepared.compressed};
}

void MuonBatch::Pieces::write_directions(const Executor& executor, const PieceTables& tables,
                                         const double* normalizers) const {
  with_policy(has_compressed_momentum, [&]<class Policy>(std::type_identity<Policy>) {
    executor.map(WriteDirection<Policy>{{{}, tables, normalizers}}, write, Order::backwards);
  });
}

void MuonBatch::Pieces::apply_results(const Executor& executor, const PieceTables& tables) const {
  with_policy(has_compressed_weights, [&]<class Policy>(std::type_identity<Policy>) {
    executor.map(ApplyResult<Policy>{{{}, tables}}, apply, Order::backwards);
  });
}

MuonBatch::MuonBatch(const ScheduledBatch& scheduled, std::span<const Iteration> iterations,
                     std::span<const Muon::Options> groups, Scratch scratch)
    : dtype_(scheduled.dtype), result_dtype_(product_dtype(dtype_, scratch.device())) {
  std::vector<Staging> stagings;
  for (const StagedParameter& staged : scheduled.staged) {
    const MuonParameter& param = *staged.param;
    const Staging& own = stagings.emplace_back(staged.take_scratch(groups[param.group], scratch));
    const Tensor result = as_dtype(own.local, result_dtype_);
    if (result.size() > 0) staged_.add(param, all_of(result), own.local, result, 1);
    if (!staged.owner) continue;
    const int owner = *staged.owner;
    constexpr std::uint64_t kAllAxes = ~std::uint64_t{0};
    gathers_.push_back({param.position, owner, kAllAxes, own.local, own.whole});
    scatters_.push_back(
        {param.position, owner, kAllAxes, result, as_dtype(own.whole, result_dtype_)});
    if (!own.row_statistics) continue;
    const Muon::Options& options = groups[param.group];
    const std::uint64_t rows = std::uint64_t{1} << Muon::row_axis(options);
    const std::uint64_t axes = options.transposed ? ~rows : 2 * rows - 1;
    gathers_.push_back(
        {param.position, owner, axes, *param.row_statistics, *own.row_statistics, true});
    scatters_.push_back(gathers_.back());
  }

  std::vector<MatrixKind> kinds(scheduled.matrices.size());
  std::ranges::transform(scheduled.matrices, kinds.begin(), &ScheduledMatrix::kind);
  iteration_ = NewtonSchulz(kinds, iterations, dtype_, scratch);
  for (std::size_t i = 0; i < kinds.size(); ++i) {
    const ScheduledMatrix& matrix = scheduled.matrices[i];
    add_matrix(matrix, i, matrix.staged ? &stagings[*matrix.staged] : nullptr,
               groups[matrix.param->group]);
    matrices_.pieces.back().input_scale = input_scale(iterations[matrix.kind.iteration]);
  }
}

void MuonBatch::add_matrix(const ScheduledMatrix& matrix, std::size_t number,
                           const Staging* staging, const Muon::Options& options) {
  const auto& [param, staged, box, stored, kind] = matrix;
  const Tensor source = box.in(staging != nullptr ? staging->whole : param->weight());
  const Tensor direction = stored.shaped_like(source, box, iteration_.input(number));
  const Tensor result = stored.shaped_like(source, box, iteration_.result(number));
  const double lr_factor = Muon::lr_factor(options, box.rows, box.columns);
  if (staging == nullptr && dtype_ == result_dtype_) {
    matrices_.add(*param, box, direction, result, lr_factor);
  } else if (staging == nullptr) {
    const Tensor copy =
        stored.shaped_like(source, box, narrowed(iteration_.spare(number), result_dtype_));
    matrices_.add(*param, box, direction, copy, lr_factor);
    returns_.add({&result, &copy});
    return_factors_.push_back(1);
  } else {
    matrices_.add_staged(*param, source, direction);
    const Tensor destination = box.in(as_dtype(staging->whole, result_dtype_));
    returns_.add({&result, &destination});
    return_factors_.push_back(lr_factor);
  }

  if (!param->row_statistics) return;
  const Tensor& statistics =
      *(staging != nullptr ? staging->row_statistics : param->row_statistics);
  const Tensor& x = iteration_.result(number);
  rows_.list.add({&x}, AxisOrder(x), {stored.rows, stored.columns},
                 stored.is_transposed != options.transposed);
  rows_.pieces.push_back(
      {param->entry, 0, 0, 0, 1, static_cast<double*>(statistics.data) + box.first_output});
  rows_.in_scratch.push_back(statistics.data != param->row_statistics->data);
}

void MuonBatch::follow_scratch(std::ptrdiff_t bytes) {
  iteration_.follow_scratch(bytes);
  staged_.follow_scratch(bytes);
  matrices_.follow_scratch(bytes);
  for (TensorList<kPair>* list : {&returns_, &rows_.list.work}) {
    for (TensorEntry<kPair>& entry : list->entries) {
      for (char*& data : entry.data) shift(data, bytes);
    }
  }
  for (std::size_t i = 0; i < rows_.pieces.size(); ++i) {
    if (rows_.in_scratch[i]) shift(rows_.pieces[i].row_statistics, bytes);
  }
  for (std::size_t i = 0; i < gathers_.size(); ++i) {
    for (Transfer* transfer : {&gathers_[i], &scatters_[i]}) {
      shift(transfer->whole.data, bytes);
      if (!transfer->is_state) shift(transfer->local.data, bytes);
    }
  }
}

void MuonBatch::plan(Executor& executor, const Checker& check) {
  multiplier_.emplace(check, executor, dtype_);
  staged_.plan(executor);
  matrices_.plan(executor);
  executor.plan_reduce<MeasureDirection<FullPrecision>>(measure_, sums_, matrices_.list);
  if (!return_factors_.empty()) {
    executor.plan_map<Scale>(return_pass_, returns_);
    executor.stage(return_factors_on_device_, return_factors_);
  }
  if (rows_.pieces.empty()) return;
  executor.stage(rows_.on_device, rows_.pieces);
  executor.plan_units(rows_.find, rows_.list, FindRowFactors::kSums);
  executor.plan_reduce<MeasureScaledRows>(rows_.measure, rows_.sums, rows_.list.work);
  executor.plan_map<ScaleRows>(rows_.scale, rows_.list.work);
  reserve_per_unit(executor, rows_.factors, rows_.list.work, rows_.list.units);
}

void MuonBatch::run(Executor& executor, const PrepareStep<Muon>& prepared) const {
  const PieceTables staged = staged_.tables(prepared), matrices = matrices_.tables(prepared);
  staged_.write_directions(executor, staged, nullptr);
  if (!gathers_.empty()) executor.communicator().exchange(Collective::gather, gathers_);

  // Only the CPU knows by now that a step is skipped. A GPU multiplies what scratch holds.
  if (!matrices_.pieces.empty() && (executor.is_cuda() || !matrices.is_idle(0))) {
    with_policy(matrices_.has_compressed_momentum, [&]<class Policy>(std::type_identity<Policy>) {
      executor.reduce_locally(MeasureDirection<Policy>{{{}, matrices}}, measure_, sums_);
    });
    executor.decide(FindNormalizers{{}, matrices, sums_.per_entry}, nullptr, measure_.entry_count);
    matrices_.write_directions(executor, matrices, sums_.per_entry);
    iteration_.run(executor, *multiplier_);
    if (!rows_.pieces.empty()) scale_rows(executor, matrices);
    executor.map(Scale{{}, {return_factors_on_device_}, false}, return_pass_, Order::forwards);
    matrices_.apply_results(executor, matrices);
  }

  if (!scatters_.empty()) executor.communicator().exchange(Collective::scatter, scatters_);
  staged_.apply_results(executor, staged);
}

void MuonBatch::scale_rows(const Executor& executor, PieceTables tables) const {
  tables.pieces = rows_.on_device;
  const UnitKernel rows{{}, rows_.find.matrices, rows_.factors};
  executor.reduce_units(FindRowFactors{{}, tables, rows.matrices, rows_.factors}, rows_.find);
  executor.reduce_locally(MeasureScaledRows{rows}, rows_.measure, rows_.sums);
  executor.map(ScaleRows{rows, rows_.sums.per_entry}, rows_.scale, Order::backwards);
}

}  // namespace optimcore::detail
