// Adafactor's passes, after that over the tiles (optim/matrix/stack.h), in their order.
#pragma once

#include "grad/norm_kernels.h"
#include "optim/matrix/stack.h"
#include "optim/rules/adafactor.h"
#include "optim/step_kernels.h"

namespace optimcore::detail {

/// What the loops over units share.
struct UnitLoop {
  TilePass pass;
  const TensorCoefficients<AdafactorFormula>* coefficients;

  /// Calls `use(c)` with the entry's coefficients, unless it is idle.
  template <class Use>
  OPTIMCORE_DEVICE_INLINE void with_coefficients(std::uint32_t entry, Use use) const {
    const auto& own = coefficients[entry];
    if (own.idle) return;
    pass.stacks[entry].is_double ? use(own.values.as_double) : use(own.values.as_float);
  }

  /// A unit's first partial sum, the distance to each next one, and their number.
  struct Partials {
    double* first;
    std::int64_t stride;
    std::uint32_t count;

    OPTIMCORE_DEVICE_INLINE double total() const {
      double sum = 0;
      OPTIMCORE_UNROLL_BY_16
      for (std::uint32_t i = 0; i < count; ++i) sum += first[i * stride];
      return sum;
    }
  };

  OPTIMCORE_DEVICE_INLINE Partials partials_of(const Stack& s, std::int64_t unit) const {
    const std::int64_t column = unit - s.row_units();
    Partials found = column < 0 ? Partials{pass.partials + s.row_partials(0) + unit, s.row_units(),
                                           s.tiles_across}
                                : Partials{pass.partials + s.column_partials(0) + column,
                                           s.column_units(), s.tiles_down};
    if (s.is_empty()) found.count = 0;
    return found;
  }
};

/// For matrices that are cut across ranks: leaves each unit's sum in its first partial, for the
/// ranks to add up.
struct AddPartials : UnitLoop {
  static OPTIMCORE_DEVICE_INLINE std::int64_t count(const Stack& s) {
    return s.is_cut ? s.row_units() + s.column_units() : 0;
  }

  OPTIMCORE_DEVICE_INLINE void operator()(std::uint32_t entry, std::int64_t unit) const {
    if (unit >= count(pass.stacks[entry])) return;
    const Partials partials = partials_of(pass.stacks[entry], unit);
    *partials.first = partials.total();
  }
};

struct MoveStatistics : UnitLoop {
  static OPTIMCORE_DEVICE_INLINE std::int64_t count(const Stack& s) {
    return s.row_units() + s.column_units();
  }

  OPTIMCORE_DEVICE_INLINE void operator()(std::uint32_t entry, std::int64_t unit) const {
    const Stack& s = pass.stacks[entry];
    if (unit >= count(s)) return;
    with_coefficients(entry, [&](const auto& c) __attribute__((always_inline)) {
      using T = decltype(c.average_share);
      const bool is_row = unit < s.row_units();
      const double length = is_row ? s.whole_columns : s.whole_rows;
      const double factor = double{c.grad.coarse} * c.grad.fine;
      const double mean = length > 0 ? squares(entry, unit) * factor * factor / length : 0;
      T& variance = is_row ? static_cast<T*>(s.row_variances)[unit]
                           : static_cast<T*>(s.column_variances)[unit - s.row_units()];
      variance = AdafactorFormula::moved(variance, mean, c.rule);
    });
  }

 private:
  OPTIMCORE_DEVICE_INLINE double squares(std::uint32_t entry, std::int64_t unit) const {
    const Stack& s = pass.stacks[entry];
    if (s.is_tiled()) return s.is_cut ? *partials_of(s, unit).first : partials_of(s, unit).total();
    if (unit < s.row_units()) return read_squares(entry, unit * s.columns, 1, s.columns);
    const auto [matrix, column] = divide(unit - s.row_units(), s.columns, s.by_columns);
    return read_squares(entry, matrix * s.rows * s.columns + column, s.columns, s.rows);
  }

  OPTIMCORE_DEVICE_INLINE double read_squares(std::uint32_t entry, std::int64_t index,
                                              std::int64_t stride, std::int64_t count) const {
    const TensorEntry<kPair>& grad = pass.tiles.entries[entry];
    const std::int64_t* strides = strides_of(grad, pass.tiles.stride_table, 0);
    double sum = 0;
    for (; count > 0; --count, index += stride) {
      const std::int64_t offset =
          strides != nullptr ? offset_in(strides, index) : index * size_of(grad.dtype[0]);
      const double g = read_at(grad.data[0] + offset, grad.dtype[0]);
      sum += g * g;
    }
    return sum;
  }
};

/// Adds up the row statistics of each tiled matrix. Its entries are those statistics.
struct AddRowVariances : Measure<Sum> {
  const Matrix* matrices;
  double* totals;

  OPTIMCORE_DEVICE_INLINE auto finisher(std::uint32_t entry) const {
    return [own = totals + matrices[entry].first_unit](std::int64_t matrix, const auto& sums) {
      own[matrix] = sums[0];
    };
  }
};

struct FindStackRowFactors : UnitLoop {
  const double* row_totals;
  double* row_factors;

  static OPTIMCORE_DEVICE_INLINE std::int64_t count(const Stack& s) { return s.matrices * s.rows; }

  OPTIMCORE_DEVICE_INLINE void operator()(std::uint32_t entry, std::int64_t row) const {
    const Stack& s = pass.stacks[entry];
    if (row >= count(s)) return;
    with_coefficients(entry, [&](const auto& c) __attribute__((always_inline)) {
      using T = decltype(c.average_share);
      T& factor = reinterpret_cast<T*>(row_factors + s.first_row_factor)[row];
      factor = 1;
      if (!s.is_factored) return;
      const T* variances = static_cast<const T*>(s.row_variances);
      const std::int64_t matrix = divide(row, s.rows, s.by_rows).row;
      double total = s.is_tiled() ? row_totals[s.first_row_total + matrix] : 0;
      for (int i = 0; !s.is_tiled() && i < s.rows; ++i) total += variances[matrix * s.rows + i];
      factor = AdafactorFormula::row_factor(variances[row], total / s.whole_rows, c.rule);
    });
  }
};

/// Finds the row factor and the column statistics of a stack's elements, from `index` on.
template <class T, bool kRegular>
struct Factors {
  static constexpr bool kIsRegular = kRegular;

  const T *row_factors, *column_variances;
  const Stack* stack;
  const std::int64_t* stride_table;
  // A regular stack needs only these, which stay in registers.
  std::uint32_t columns = stack->columns;
  Divisor by_rows = stack->quickly_by_rows, by_columns = stack->quickly_by_columns;

  OPTIMCORE_DEVICE_INLINE Run<T> operator()(std::uint32_t index) const
    requires kRegular
  {
    const std::uint32_t row = index / by_columns, column = index - row * columns;
    return {row_factors[row], column_variances + (row / by_rows * columns + column),
            columns - column};
  }

  OPTIMCORE_DEVICE_INLINE Run<T> operator()(std::int64_t index) const
    requires(!kRegular)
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

/// What the two passes over the weights share. They go in the weights' memory order. Regular stacks
/// have kernels of their own, as the general code would take all of their registers.
template <class Policy, bool kRegular>
struct DirectionKernel : StepKernel<AdafactorFormula, Policy> {
  using Base = StepKernel<AdafactorFormula, Policy>;
  static constexpr bool kIsGeneral = Policy::kIsCompressed || !kRegular;
  static constexpr Specialize kSpecialize = kIsGeneral ? Specialize::bfloat16 : Specialize::common;

  const Stack* stacks;
  const double* row_factors;
  const std::int64_t* stride_table;

  template <class T>
  OPTIMCORE_DEVICE_INLINE auto constants(std::uint32_t entry) const {
    struct WithFactors : Base::template Constants<T> {
      Factors<T, kRegular> factors;
    };
    const Stack& s = stacks[entry];
    return WithFactors{Base::template constants<T>(entry),
                       {reinterpret_cast<const T*>(row_factors + s.first_row_factor),
                        static_cast<const T*>(s.column_variances), &s, stride_table}};
  }
};

/// Sums the squares of the direction and, if they matter, those of the weight.
template <bool kRegular>
struct MeasureStep : DirectionKernel<FullPrecision, kRegular> {
  using Reducer = SumSquares;
  static constexpr int kSums = 2;
  static constexpr int kDepth = kRegular ? 2 : 1;
  static constexpr unsigned kPrefetched = 0;
  /// CUDA: a block has many tables to read before it starts, so it takes more than usual.
  static constexpr std::uint32_t kChunk = kRegular ? 32768 : 4096;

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

template <class Policy, bool kRegular>
struct ApplyDirection : DirectionKernel<Policy, kRegular> {
  static constexpr int kDepth = ApplyDirection::kIsGeneral ? 1 : 2;
  static constexpr std::uint32_t kChunk = kRegular ? 8192 : 4096;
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
#define OPTIMCORE_DIRECTION_KERNELS(regular)            \
  OPTIMCORE_REDUCE(MeasureStep<regular>)                \
  OPTIMCORE_MAP(ApplyDirection<FullPrecision, regular>) \
  OPTIMCORE_MAP(ApplyDirection<CompressedFor<AdafactorFormula>, regular>)
#define OPTIMCORE_ADAFACTOR_KERNELS       \
  OPTIMCORE_REDUCE_UNITS(AddRowVariances) \
  OPTIMCORE_DIRECTION_KERNELS(true)       \
  OPTIMCORE_DIRECTION_KERNELS(false)
// clang-format on

}  // namespace optimcore::detail
