// Adafactor's two passes over the weights, and the decision between them.
#pragma once

#include "optim/adafactor/statistics_kernels.h"

namespace optimcore::detail {

/// Finds the row factor and the column statistics of a stack's elements, from `index` on.
template <class T, StackForm kForm>
struct Factors {
  static constexpr Runs kRuns = kForm == StackForm::regular     ? Runs::of_vectors
                                : kForm == StackForm::row_major ? Runs::cheap_to_find
                                                                : Runs::any;

  const T *row_factors, *column_variances;
  const Stack* stack;
  const std::int64_t* stride_table;
  // A row-major stack needs only these, which stay in registers.
  std::uint32_t columns = stack->columns;
  Divisor by_rows = stack->quickly_by_rows, by_columns = stack->quickly_by_columns;

  OPTIMCORE_DEVICE_INLINE Run<T> operator()(std::uint32_t index) const
    requires(kForm != StackForm::general)
  {
    const std::uint32_t row = index / by_columns, column = index - row * columns;
    return {row_factors[row], column_variances + (row / by_rows * columns + column),
            columns - column};
  }

  OPTIMCORE_DEVICE_INLINE Run<T> operator()(std::int64_t index) const
    requires(kForm == StackForm::general)
  {
    const Stack& s = *stack;
    if (s.index_strides_at != 0) index = offset_in(stride_table + s.index_strides_at, index);
    if (s.rows * s.columns == 1) return {row_factors[index], column_variances + index, 1};
    const auto [row, column] = divide(index, s.columns, s.by_columns);
    const std::int64_t matrix = divide(row, s.rows, s.by_rows).row;
    return {row_factors[row], column_variances + matrix * s.columns + column,
            s.index_strides_at != 0 ? 1 : s.columns - column};
  }
};

/// What the two passes over the weights share. They go in the weights' memory order. Each form of
/// stack has kernels of its own, as the general code would take all of the others' registers.
template <class Policy, StackForm kForm>
struct DirectionKernel : StepKernel<AdafactorFormula, Policy> {
  using Base = StepKernel<AdafactorFormula, Policy>;
  static constexpr bool kIsGeneral = Policy::kIsCompressed || kForm == StackForm::general;
  static constexpr Specialize kSpecialize = kIsGeneral ? Specialize::bfloat16 : Specialize::common;

  const Stack* stacks;
  const double* row_factors;
  const std::int64_t* stride_table;

  template <class T>
  OPTIMCORE_DEVICE_INLINE auto constants(std::uint32_t entry) const {
    struct WithFactors : Base::template Constants<T> {
      Factors<T, kForm> factors;
    };
    const Stack& s = stacks[entry];
    return WithFactors{Base::template constants<T>(entry),
                       {reinterpret_cast<const T*>(row_factors + s.first_row_factor),
                        static_cast<const T*>(s.column_variances), &s, stride_table}};
  }
};

/// Sums the squares of the direction and, if they matter, those of the weight.
template <StackForm kForm>
struct MeasureStep : DirectionKernel<FullPrecision, kForm> {
  using Reducer = SumSquares;
  static constexpr int kSums = 2;
  static constexpr int kDepth = MeasureStep::kIsGeneral ? 1 : 2;
  static constexpr unsigned kPrefetched = 0;
  /// CUDA: a block has many tables to read before it starts, so it takes more than usual.
  static constexpr std::uint32_t kChunk = kForm == StackForm::regular     ? 32768
                                          : kForm == StackForm::row_major ? 16384
                                                                          : 4096;

  template <class At, class Constants, class Accumulators>
  OPTIMCORE_DEVICE_INLINE void operator()(const At& at, const Constants& c,
                                          Accumulators& sums) const {
    const auto [row, column] = at.gather_runs(c.factors);
    const auto g = load(at, kGrad);
    if (c.rule.measures_weight) sums[1].add(load_any_weight(at));
    sums[0].add(AdafactorFormula::direction(c.grad.times(g), row, column, c.rule));
  }
};

struct FindStepSizes : Decision {
  PrepareStep<AdafactorFormula> step;
  const Stack* stacks;
  const double* squares;

  OPTIMCORE_DEVICE_INLINE void operator()(double /*total*/, std::uint32_t entry) const {
    auto& own = step.coefficients[entry];
    if (own.idle) return;
    const ParameterMetadata param = step.params[entry];
    const Stack& s = stacks[entry];
    const auto rms = [&](int k) {
      return sqrt(squares[2 * std::size_t{entry} + k] / maximum(s.whole_size, 1.0));
    };
    if (s.weight_rms != nullptr) *s.weight_rms = rms(1);
    own.values.fill(step.entries[entry].dtype[kWeight], [&](auto& c) {
      AdafactorFormula::set_step_size(c.rule, step.groups.options[param.group],
                                      static_cast<double>(*param.count), rms(0), rms(1));
    });
  }
};

template <class Policy, StackForm kForm>
struct ApplyDirection : DirectionKernel<Policy, kForm> {
  static constexpr int kDepth = ApplyDirection::kIsGeneral ? 1 : 2;
  static constexpr std::uint32_t kChunk = kForm == StackForm::regular ? 8192 : 4096;
  static constexpr bool kTallies = true;

  template <class At, class Constants, class Tally>
  OPTIMCORE_DEVICE_INLINE void operator()(const At& at, const Constants& c,
                                          const Tally& tally) const {
    const auto [row, column] = at.gather_runs(c.factors);
    const auto stored = c.storage.on(at);
    auto moments = load_moments<AdafactorFormula>(stored);
    const auto g = load(at, kGrad);
    const auto p = stored.weight();
    const auto u = AdafactorFormula::direction(c.grad.times(g), row, column, c.rule);
    const auto step = AdafactorFormula::update(p, u, moments, c.rule);
    move_weight<AdafactorFormula>(stored, p, step, c.average_share, tally);
    store_moments<AdafactorFormula>(stored, moments);
  }
};

// Each backend expands this.
// clang-format off
#define OPTIMCORE_DIRECTION_KERNELS(form)            \
  OPTIMCORE_REDUCE(MeasureStep<form>)                \
  OPTIMCORE_MAP(ApplyDirection<FullPrecision, form>) \
  OPTIMCORE_MAP(ApplyDirection<CompressedFor<AdafactorFormula>, form>)
#define OPTIMCORE_ADAFACTOR_KERNELS                 \
  OPTIMCORE_REDUCE_UNITS(AddRowVariances)           \
  OPTIMCORE_DIRECTION_KERNELS(StackForm::regular)   \
  OPTIMCORE_DIRECTION_KERNELS(StackForm::row_major) \
  OPTIMCORE_DIRECTION_KERNELS(StackForm::general)
// clang-format on

}  // namespace optimcore::detail
