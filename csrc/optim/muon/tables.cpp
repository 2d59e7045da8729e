#include "optim/muon/tables.h"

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

std::ptrdiff_t distance(const Tensor& from, const Tensor& to) {
  return static_cast<char*>(to.data) - static_cast<char*>(from.data);
}

PieceTables tables_for(const Piece* pieces, const std::int64_t* stride_table,
                       const Prepared& prepared) {
  return {pieces,
          stride_table,
          prepared.params,
          prepared.groups.options,
          prepared.coefficients,
          prepared.compressed};
}

}  // namespace

void Pieces::add(const Job& job, Route route, const Tensor* direction, const Tensor& result,
                 double lr_factor) {
  const MuonParameter& param = *job.param;
  std::array<Tensor, kStepOperands<Muon>> parts;
  TensorList<kPieceOperands>::Operands operands{};
  for (int k = 0; k < kStepOperands<Muon>; ++k) {
    if (param.operands[k]) operands[k] = &(parts[k] = job.box.in(*param.operands[k]));
  }
  operands[kDirection] = direction;
  operands[kResult] = &result;
  list_.add(operands);

  const Tensor& momentum = *param.operands[kMoment];
  const Placement place{param.whole_shape(), job.box.offset};
  const ElementIndices indices = list_indices(parts[kWeight], &place, list_.stride_table);
  const std::int64_t first_block =
      momentum.dtype == DType::int8 ? distance(momentum, parts[kMoment]) / kStateBlock : 0;
  pieces_.push_back({param.entry, indices.first, indices.strides_at, first_block, lr_factor});
  sources_.push_back({route, &param, distance(*param.operands[kGrad], parts[kGrad])});
  has_compressed_momentum_ |= size_of(momentum.dtype) < 4;
  has_compressed_weights_ |= (size_of(param.weight().dtype) == 2 && operands[kMaster] == nullptr);
}

void Pieces::add_fragment(const Job& job, const Tensor& received, const Tensor& direction) {
  TensorList<kPieceOperands>::Operands operands = {&received, &received};
  operands[kDirection] = &direction;
  list_.add(operands);
  pieces_.push_back({job.param->entry});
  sources_.push_back({Route::iteration, nullptr, 0});
}

void Pieces::end_matrix(std::uint32_t count, double input_scale) {
  for (Piece& piece : std::span(pieces_).last(count)) {
    piece.first_of_matrix = static_cast<std::uint32_t>(pieces_.size() - count);
    piece.count_in_matrix = count;
    piece.input_scale = input_scale;
  }
}

void Pieces::plan(Executor& executor, NormTracker& tracker) {
  if (pieces_.empty()) return;
  for (std::size_t i = 0; i < sources_.size(); ++i) {
    if (const auto [route, param, offset] = sources_[i]; param != nullptr)
      list_.entries[i].data[kGrad] = static_cast<char*>(param->operands[kGrad]->data) + offset;
  }
  executor.stage(on_device_, pieces_);
  for (const Route route : {Route::buffer, Route::iteration, Route::nowhere}) {
    if (std::ranges::count(sources_, route, &Source::route) == 0) continue;
    const auto takes_it = [&](std::size_t i) { return sources_[i].route == route; };
    with_policy(has_compressed_momentum_, [&]<class Policy>(std::type_identity<Policy>) {
      executor.plan_map<WriteDirection<Policy>>(advance_[static_cast<int>(route)], list_, takes_it);
    });
    if (route != Route::iteration) continue;
    executor.plan_reduce<MeasureDirection<FullPrecision>>(measure_, sums_, list_,
                                                          cuda::kReduceChunk, takes_it);
    executor.reserve(normalizers_, pieces_.size());
  }
  with_policy(has_compressed_weights_, [&]<class Policy>(std::type_identity<Policy>) {
    const auto chunks = executor.plan_map<ApplyResult<Policy>>(
        apply_, list_, [&](std::size_t i) { return sources_[i].param != nullptr; });
    tracker.follow(apply_.tallies, chunks, [&](std::size_t i) { return pieces_[i].param; });
  });
}

void Pieces::advance(const Executor& executor, const Prepared& prepared, Route route) const {
  const Pass<kPieceOperands>& pass = advance_[static_cast<int>(route)];
  if (pass.chunk_count == 0) return;
  const PieceTables tables = tables_for(on_device_, pass.stride_table, prepared);
  const bool normalizes = route == Route::iteration;
  with_policy(has_compressed_momentum_, [&]<class Policy>(std::type_identity<Policy>) {
    if (normalizes) {
      executor.reduce_locally(MeasureDirection<Policy>{{{}, tables}}, measure_, sums_);
      executor.decide(FindNormalizers{{}, tables, sums_.per_entry, normalizers_}, nullptr,
                      pieces_.size());
    }
    executor.map(WriteDirection<Policy>{{{}, tables, normalizes ? normalizers_ : nullptr}}, pass,
                 Order::backwards);
  });
}

void Pieces::apply_results(const Executor& executor, const Prepared& prepared) const {
  const PieceTables tables = tables_for(on_device_, apply_.stride_table, prepared);
  with_policy(has_compressed_weights_, [&]<class Policy>(std::type_identity<Policy>) {
    executor.map(ApplyResult<Policy>{{{}, tables}}, apply_, Order::backwards);
  });
}

void Copies::add(Phase phase, const Job& job, const Tensor& from, const Tensor& to, double factor) {
  if (from.size() == 0) return;
  list_.add({&from, &to});
  pieces_.push_back({.param = job.param->entry, .lr_factor = factor});
  phases_.push_back(phase);
}

void Copies::plan(Executor& executor) {
  if (pieces_.empty()) return;
  executor.stage(on_device_, pieces_);
  for (std::size_t phase = 0; phase < passes_.size(); ++phase) {
    executor.plan_map<CopyPiece>(passes_[phase], list_, [&](std::size_t i) {
      return phases_[i] == static_cast<Phase>(phase);
    });
  }
}

void Copies::run(const Executor& executor, const Prepared& prepared, Phase phase) const {
  executor.map(CopyPiece{{}, tables_for(on_device_, nullptr, prepared)},
               passes_[static_cast<int>(phase)], Order::forwards);
}

void RowScaling::add(const Job& job, const Tensor& result, bool by_column, double* statistics) {
  list_.add({&result}, AxisOrder(result), {result.shape[1], result.shape[2]}, by_column);
  pieces_.push_back({.param = job.param->entry, .row_statistics = statistics});
}

void RowScaling::follow(const ScratchMove& move) {
  move(list_.work);
  for (Piece& piece : pieces_) move(piece.row_statistics);
}

void RowScaling::plan(Executor& executor) {
  if (pieces_.empty()) return;
  executor.stage(on_device_, pieces_);
  executor.plan_units(find_, list_, FindRowFactors::kSums);
  executor.plan_reduce<MeasureScaledRows>(measure_, sums_, list_.work);
  executor.plan_map<ScaleRows>(scale_, list_.work);
  reserve_per_unit(executor, factors_, list_.work, list_.units);
}

void RowScaling::run(const Executor& executor, const Prepared& prepared) const {
  if (pieces_.empty()) return;
  const PieceTables tables = tables_for(on_device_, nullptr, prepared);
  const UnitKernel rows{{}, find_.matrices, factors_};
  executor.reduce_units(FindRowFactors{{}, tables, rows.matrices, factors_}, find_);
  executor.reduce_locally(MeasureScaledRows{rows}, measure_, sums_);
  executor.map(ScaleRows{rows, sums_.per_entry}, scale_, Order::backwards);
}

}  // namespace optimcore::detail
