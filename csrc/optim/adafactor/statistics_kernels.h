// The loops that update Adafactor's row and column statistics, and find each row's factor. They
// follow the pass over the tiles (optim/matrix/stack.h), in this order.
#pragma once

#include <utility>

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

  /// A statistic's next value, from the sum of squares of its `length` raw gradients.
  template <class T>
  static OPTIMCORE_DEVICE_INLINE T moved(T variance, double squares, double length, const auto& c) {
    const double factor = double{c.grad.coarse} * c.grad.fine;
    return AdafactorFormula::moved(variance, length > 0 ? squares * factor * factor / length : 0,
                                   c.rule);
  }

  /// What each of a tiny matrix's `length` rows or columns counts for in a mean.
  template <class T>
  static OPTIMCORE_DEVICE_INLINE T share_of(int length) {
    return 1 / static_cast<T>(length);
  }

  /// A tiny matrix's statistic, moved by the raw gradients `grad(0)` to `grad(length - 1)`. There
  /// are about as many such statistics as weights, so this uses no wider type than `T`. No term is
  /// larger than the result, and so none overflows unless the result does.
  template <class T>
  static OPTIMCORE_DEVICE_INLINE T moved_by(T variance, const auto& grad, int length, T share,
                                            const auto& c) {
    const T weight = c.rule.take * share;
    // Two sums take turns, which halves the rounding error.
    T latest = 0, other = 0;
    for (int i = 0; i < length; ++i) {
      const T g = c.grad.times(grad(i));
      other = std::exchange(latest, other + weight * g * g);
    }
    return AdafactorFormula::moved(variance, T{0}, c.rule) + (latest + other);
  }

  /// The mean of a tiny matrix's row statistics. Scaling each one first avoids overflow.
  template <class T>
  static OPTIMCORE_DEVICE_INLINE T mean_of(const T* variances, int rows, T share) {
    T mean = 0;
    for (int i = 0; i < rows; ++i) mean += variances[i] * share;
    return mean;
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
    return s.filter_side == 0 ? s.row_units() + s.column_units() : 0;
  }

  OPTIMCORE_DEVICE_INLINE void operator()(std::uint32_t entry, std::int64_t unit) const {
    const Stack& s = pass.stacks[entry];
    if (unit >= count(s)) return;
    with_coefficients(entry, [&](const auto& c) __attribute__((always_inline)) {
      using T = decltype(c.average_share);
      const bool is_row = unit < s.row_units();
      T& variance = is_row ? static_cast<T*>(s.row_variances)[unit]
                           : static_cast<T*>(s.column_variances)[unit - s.row_units()];
      if (s.is_tiled()) {
        const Partials partials = partials_of(s, unit);
        variance = moved(variance, s.is_cut ? *partials.first : partials.total(),
                         is_row ? s.whole_columns : s.whole_rows, c);
      } else {
        variance = moved_by_reading(variance, entry, elements_of(s, unit), c);
      }
    });
  }

 private:
  struct Elements {
    std::int64_t first, stride, count;
  };

  static OPTIMCORE_DEVICE_INLINE Elements elements_of(const Stack& s, std::int64_t unit) {
    if (unit < s.row_units()) return {unit * s.columns, 1, s.columns};
    const auto [matrix, column] = divide(unit - s.row_units(), s.columns, s.by_columns);
    return {matrix * s.rows * s.columns + column, s.columns, s.rows};
  }

  template <class T>
  OPTIMCORE_DEVICE_INLINE T moved_by_reading(T variance, std::uint32_t entry, Elements elements,
                                             const auto& c) const {
    const TensorEntry<kPair>& grad = pass.tiles.entries[entry];
    const std::int64_t* strides = strides_of(grad, pass.tiles.stride_table, 0);
    const auto read_grad = [&](int i) {
      const std::int64_t index = elements.first + i * elements.stride;
      const std::int64_t offset =
          strides != nullptr ? offset_in(strides, index) : index * size_of(grad.dtype[0]);
      return read_at<T>(grad.data[0] + offset, grad.dtype[0]);
    };
    const auto length = static_cast<int>(elements.count);
    return moved_by(variance, read_grad, length, share_of<T>(length), c);
  }
};

/// Adds up the row statistics of each tiled matrix. Its entries are those statistics.
struct AddRowVariances : MeasureUnits<Sum> {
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

  static OPTIMCORE_DEVICE_INLINE std::int64_t count(const Stack& s) {
    return s.filter_side == 0 ? s.matrices * s.rows : 0;
  }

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
      const T mean = s.is_tiled()
                         ? T(row_totals[s.first_row_total + matrix] / s.whole_rows)
                         : mean_of(variances + matrix * s.rows, s.rows, share_of<T>(s.rows));
      factor = AdafactorFormula::row_factor(variances[row], mean, c.rule);
    });
  }
};

/// Gives the bits of `MoveStatistics` and `FindStackRowFactors`, for stacks with this
/// `filter_side`. Their statistics are about as large as the weight, so it pays to visit them only
/// once.
template <int kSide>
struct MoveFilterStatistics : UnitLoop {
  /// The filters that one index takes, so that a GPU thread has enough loads in flight.
  static constexpr int kFilters = kSide == 1 ? 4 : 1;
  static constexpr int kArea = kSide * kSide;

  double* row_factors;
  bool has_moved;  ///< An earlier call has moved the statistics, and only the factors are wanted.

  static OPTIMCORE_DEVICE_INLINE std::int64_t count(const Stack& s) {
    return s.filter_side == kSide ? (s.matrices + kFilters - 1) / kFilters : 0;
  }

  OPTIMCORE_DEVICE_INLINE void operator()(std::uint32_t entry, std::int64_t index) const {
    const Stack& s = pass.stacks[entry];
    if (index >= count(s) || coefficients[entry].idle) return;
    const auto c = coefficients[entry].values.as_float;
    float* rows = static_cast<float*>(s.row_variances);
    float* columns = static_cast<float*>(s.column_variances);
    float* factors = reinterpret_cast<float*>(row_factors + s.first_row_factor);
    const std::uint32_t first = index, gap = count(s), end = s.matrices;
    // A filter beyond the end is loaded from the first one's place, and not stored.
    const auto number = [&](int k) { return first + k * gap < end ? first + k * gap : first; };

    std::array<Filter, kFilters> filters;
    const TensorEntry<kPair>& grad = pass.tiles.entries[entry];
    const auto load_filters = [&](DType dtype) __attribute__((always_inline)) {
      OPTIMCORE_UNROLL
      for (int k = 0; k < kFilters; ++k) {
        const std::size_t n = number(k);
        filters[k].load(grad.data[0] + n * kArea * size_of(dtype), dtype, rows + n * kSide,
                        columns + n * kSide);
      }
    };
    // With a constant dtype, no branch stands between the loads.
    grad.dtype[0] == DType::float32 ? load_filters(DType::float32) : load_filters(DType::bfloat16);

    // Not from `kSide`: the compiler's division could round differently from a GPU's.
    const float share = share_of<float>(s.rows);
    OPTIMCORE_UNROLL
    for (int k = 0; k < kFilters; ++k) {
      if (first + k * gap >= end) break;
      const std::size_t unit = std::size_t{number(k)} * kSide;
      if (!has_moved) filters[k].move(share, c);
      filters[k].store(rows + unit, columns + unit, factors + unit, share, c.rule);
    }
  }

 private:
  struct Filter {
    std::array<float, kArea> grad;
    std::array<float, kSide> rows, columns;

    OPTIMCORE_DEVICE_INLINE void load(const char* from, DType dtype, const float* row_variances,
                                      const float* column_variances) {
      OPTIMCORE_UNROLL
      for (int i = 0; i < kArea; ++i) grad[i] = read_at<float>(from + i * size_of(dtype), dtype);
      OPTIMCORE_UNROLL
      for (int i = 0; i < kSide; ++i) {
        rows[i] = row_variances[i];
        columns[i] = column_variances[i];
      }
    }

    OPTIMCORE_DEVICE_INLINE void move(float share, const auto& c) {
      OPTIMCORE_UNROLL
      for (int i = 0; i < kSide; ++i) {
        const auto in_row = [&](int j) { return grad[i * kSide + j]; };
        const auto in_column = [&](int j) { return grad[j * kSide + i]; };
        rows[i] = moved_by(rows[i], in_row, kSide, share, c);
        columns[i] = moved_by(columns[i], in_column, kSide, share, c);
      }
    }

    OPTIMCORE_DEVICE_INLINE void store(float* row_variances, float* column_variances,
                                       float* factors, float share, const auto& rule) const {
      const float mean = mean_of(rows.data(), kSide, share);
      OPTIMCORE_UNROLL
      for (int i = 0; i < kSide; ++i) {
        row_variances[i] = rows[i];
        column_variances[i] = columns[i];
        factors[i] = AdafactorFormula::row_factor(rows[i], mean, rule);
      }
    }
  };
};

}  // namespace optimcore::detail
