#include "optim/adafactor/statistics.h"

#include <bit>

namespace optimcore::detail {
namespace {

/// Tiles are tall enough that their partial sums are a few percent of the gradient's size.
constexpr int kCpuTileRows = 128;
/// CUDA: the rows that each team takes. Small tensors need more tiles to fill the GPU.
constexpr int kTeamRows = 16, kTeamRowsIfLarge = 32;
constexpr std::int64_t kLargeTensor = 1 << 23;

Stack stack_of(const Dims& shape, const Dims& whole_shape) {
  const std::size_t rank = shape.size();
  const std::int64_t size = layout_of(DType::int8, shape).size();
  Stack s{};
  s.is_factored = rank >= 2;
  s.matrices = 1;
  for (std::size_t axis = 0; axis + 2 < rank; ++axis) s.matrices *= shape[axis];
  s.rows = s.is_factored ? shape[rank - 2] : 1;
  s.columns = s.is_factored ? shape[rank - 1] : size;
  s.whole_rows = s.is_factored ? static_cast<double>(whole_shape[rank - 2]) : 1;
  s.whole_columns = s.is_factored ? static_cast<double>(whole_shape[rank - 1]) : 0;
  s.whole_size = static_cast<double>(layout_of(DType::int8, whole_shape).size());
  s.by_rows = reciprocal_of(s.rows);
  s.by_columns = reciprocal_of(s.columns);
  return s;
}

/// Whether the last of the `gradients` suits `MoveFilterStatistics`.
bool is_common_filter(const Stack& s, const TensorList<kPair>& gradients) {
  const TensorEntry<kPair>& grad = gradients.entries.back();
  return s.rows == s.columns && (s.rows == 1 || s.rows == 3) && !s.is_cut && !s.is_double &&
         grad.count < (1LL << 31) &&
         strides_of(grad, gradients.stride_table.data(), 0) == nullptr &&
         (grad.dtype[0] == DType::float32 || grad.dtype[0] == DType::bfloat16);
}

void choose_tiles(Stack& s, const TensorEntry<kPair>& grad, Device device) {
  s.tile_rows = kCpuTileRows;
  s.tile_columns = kLanewiseTotals;
  if (device.is_cuda()) {
    const int each = tile_columns_each(grad.dtype[0] == DType::float64);
    const auto wanted = static_cast<unsigned>(at_most(ceil_div(s.columns, each), 32));
    const int team = static_cast<int>(std::bit_ceil(wanted));
    s.team_shift = std::countr_zero(std::bit_ceil(wanted));
    s.tile_rows =
        cuda::kThreads / team * (grad.count < kLargeTensor ? kTeamRows : kTeamRowsIfLarge);
    s.tile_columns = team * each;
  }
  s.tiles_down = std::max<std::int64_t>(ceil_div(s.rows, s.tile_rows), 1);
  s.tiles_across = std::max<std::int64_t>(ceil_div(s.columns, s.tile_columns), 1);
}

}  // namespace

void FactoredStatistics::clear(std::size_t expected) {
  gradients_.clear(expected);
  stacks_.clear();
  row_variances_ = UnitList();
  cuts_.clear();
  partial_count_ = row_factor_count_ = 0;
}

void FactoredStatistics::add_idle() {
  gradients_.add_empty();
  stacks_.emplace_back();
}

void FactoredStatistics::add(const ParameterTensors& param, std::uint32_t index_strides_at) {
  const Dims& shape = param.weight.shape;
  const auto entry = static_cast<std::uint32_t>(stacks_.size());
  gradients_.add({&param.grad}, AxisOrder(layout_of(param.grad.dtype, shape)));
  Stack& s = stacks_.emplace_back(
      stack_of(shape, param.placement != nullptr ? param.placement->whole_shape : shape));
  s.is_double = param.weight.dtype == DType::float64;
  s.index_strides_at = index_strides_at;
  std::array<const Tensor*, kStatisticCount<AdafactorFormula>> statistics{};
  for (std::size_t k = 0; k < param.slots.size(); ++k) {
    if (param.slots[k].role == Role::statistic) statistics[param.slots[k].number] = &param.state[k];
  }
  const auto [rows, columns, variance, weight_rms] = statistics;
  s.column_variances = (s.is_factored ? columns : variance)->data;
  if (weight_rms != nullptr) s.weight_rms = static_cast<double*>(weight_rms->data);
  if (index_strides_at == 0 && !s.is_empty() && param.weight.size() < (1LL << 31)) {
    const bool has_vectors = s.columns % cuda::kVector == 0 &&
                             reinterpret_cast<std::uintptr_t>(s.column_variances) % 16 == 0;
    s.form = has_vectors ? StackForm::regular : StackForm::row_major;
    s.quickly_by_rows = Divisor(s.rows);
    s.quickly_by_columns = Divisor(s.columns);
  }
  s.first_row_factor = row_factor_count_;
  row_factor_count_ += ceil_div(s.matrices * s.rows, s.is_double ? 1 : 2);
  if (!s.is_factored) return;

  s.row_variances = rows->data;
  const std::size_t row_axis = shape.size() - 2;
  const std::uint64_t cut = param.placement != nullptr ? param.placement->cut_axes >> row_axis : 0;
  s.is_cut = cut != 0;
  if (s.is_cut) cuts_.push_back({entry, param.position, row_axis, cut});
  if (is_common_filter(s, gradients_)) s.filter_side = s.rows;
  if (!s.is_cut && std::max(s.rows, s.columns) <= kTinySide) return;

  choose_tiles(s, gradients_.entries.back(), param.weight.device);
  s.first_partial = partial_count_;
  partial_count_ = s.column_partials(s.tiles_down);
  s.first_row_total = row_variances_.units;
  row_variances_.add({rows}, AxisOrder(*rows), {s.matrices, s.rows}, false);
}

void FactoredStatistics::move_gradient(std::size_t entry, void* data) {
  gradients_.entries[entry].data[0] = static_cast<char*>(data);
}

template <class Loop>
void FactoredStatistics::plan_loop(Executor& executor, Pass<kPair>& pass) const {
  executor.plan_index_loop(pass, gradients_,
                           [&](std::size_t i) { return Loop::count(stacks_[i]); });
}

void FactoredStatistics::plan(Executor& executor) {
  executor.plan(tiles_.tiles, gradients_, [&](std::size_t i) {
    const Stack& s = stacks_[i];
    return s.is_empty() ? 0 : s.matrices * s.tiles_down * s.tiles_across;
  });
  executor.stage(tiles_.stacks, stacks_);
  if (!cuts_.empty()) plan_loop<AddPartials>(executor, add_partials_);
  plan_loop<MoveStatistics>(executor, move_statistics_);
  executor.plan_units(add_row_variances_, row_variances_, AddRowVariances::kSums);
  plan_loop<FindStackRowFactors>(executor, find_row_factors_);
  plan_loop<MoveFilterStatistics<1>>(executor, filters_of_1_);
  plan_loop<MoveFilterStatistics<3>>(executor, filters_of_3_);
  executor.reserve(tiles_.partials, partial_count_);
  executor.reserve(row_totals_, row_variances_.units);
  executor.reserve(row_factors_, row_factor_count_);
}

void FactoredStatistics::run(const Executor& executor,
                             const TensorCoefficients<AdafactorFormula>* coefficients) const {
  const UnitLoop units{tiles_, coefficients};
  if (!executor.communicator().knows_next()) {
    sum_tiles(executor);
    if (!cuts_.empty()) executor.index_loop(AddPartials{units}, add_partials_);
  }
  add_up_shards(executor, Cut::kRows, [&](const Stack& s) {
    return std::span(tiles_.partials + s.column_partials(0), s.column_units());
  });
  add_up_shards(executor, Cut::kColumns, [&](const Stack& s) {
    return std::span(tiles_.partials + s.row_partials(0), s.row_units());
  });
  const bool has_moved = executor.communicator().knows_next();
  executor.index_loop(MoveFilterStatistics<1>{units, row_factors_, has_moved}, filters_of_1_);
  executor.index_loop(MoveFilterStatistics<3>{units, row_factors_, has_moved}, filters_of_3_);
  if (!has_moved) {
    executor.index_loop(MoveStatistics{units}, move_statistics_);
    executor.reduce_units(AddRowVariances{{}, add_row_variances_.matrices, row_totals_},
                          add_row_variances_);
  }
  add_up_shards(executor, Cut::kRows, [&](const Stack& s) {
    return std::span(row_totals_ + s.first_row_total, s.matrices);
  });
  executor.index_loop(FindStackRowFactors{units, row_totals_, row_factors_}, find_row_factors_);
}

void FactoredStatistics::sum_tiles(const Executor& executor) const {
  const Pass<kPair>& tiles = tiles_.tiles;
  if (tiles.chunk_count == 0) return;
  if (executor.on_cuda([&](auto stream) { cuda::sum_tiles(tiles_, stream); })) return;
  const auto sum = cpu::for_current_isa([](auto isa) { return &cpu::sum_tiles<isa()>; });
  cpu::parallel_for(tiles.chunk_count, {executor.threads(), tiles.elements},
                    [&](auto begin, auto end) {
                      const cpu::FloatMode mode(false);
                      sum(tiles_, begin, end);
                    });
}

template <class SumsOf>
void FactoredStatistics::add_up_shards(const Executor& executor, std::uint64_t axis,
                                       SumsOf sums_of) const {
  std::vector<PartialSums> sums;
  for (const Cut& cut : cuts_) {
    if ((cut.axes & axis) == 0) continue;
    const std::span<double> own = sums_of(stacks_[cut.entry]);
    const Tensor local = view(own.data(), DType::float64, {std::ssize(own)}, executor.device());
    sums.push_back({cut.position, axis << cut.row_axis, local});
  }
  executor.communicator().add_up(sums);
}

}  // namespace optimcore::detail
