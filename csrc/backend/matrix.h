// Reducing the units of a tensor, each by itself. In a suitable axis order any tensor is a matrix
// whose rows, or whose columns, are its units, and that is cut into tiles.
//
// A kernel for `reduce_units` is one for `reduce` that also has `finisher(entry)`. What that
// returns is called once for each unit, with its number in the entry and its totals.
#pragma once

#include "backend/multi_tensor.h"

namespace optimcore::detail {

struct Place {
  std::int64_t row, column;
};

/// 2^64 / columns, rounded down.
constexpr std::uint64_t reciprocal_of(std::int64_t columns) {
  return ~std::uint64_t{0} / (columns > 0 ? columns : 1);
}

/// The quotient and the remainder of `index / columns`, without a division.
OPTIMCORE_DEVICE_INLINE Place divide(std::int64_t index, std::int64_t columns,
                                     std::uint64_t reciprocal) {
#ifdef __CUDACC__
  const auto row = static_cast<std::int64_t>(__umul64hi(index, reciprocal));
#else
  const auto row = static_cast<std::int64_t>(
      static_cast<__uint128_t>(static_cast<std::uint64_t>(index)) * reciprocal >> 64);
#endif
  const std::int64_t column = index - row * columns;
  return column < columns ? Place{row, column} : Place{row + 1, column - columns};
}

struct Matrix {
  std::int64_t rows, columns;
  std::uint64_t reciprocal;    ///< Of `columns`.
  std::int64_t first_unit;     ///< Among the units of all entries.
  std::int64_t first_partial;  ///< Among the partial totals of all entries.
  std::int32_t tile_rows, tile_columns;
  std::uint32_t tiles_across;
  std::uint16_t segments;   ///< The tiles that share each unit.
  std::uint8_t team_shift;  ///< CUDA: 2 to this many threads work side by side along a row.
  bool by_column;           ///< Whether the units are the columns.

  OPTIMCORE_DEVICE_INLINE std::int64_t units() const { return by_column ? columns : rows; }

  OPTIMCORE_DEVICE_INLINE Place place_of(std::int64_t index) const {
    return divide(index, columns, reciprocal);
  }

  OPTIMCORE_DEVICE_INLINE void advance(Place& place) const {
    if (++place.column == columns) place = {place.row + 1, 0};
  }
};

struct Tile {
  Place corner;
  int rows, columns;
  std::uint32_t segment;
};

OPTIMCORE_DEVICE_INLINE Tile tile_in(const Matrix& m, std::uint32_t number) {
  const std::uint32_t down = number / m.tiles_across;
  const std::uint32_t across = number % m.tiles_across;
  const Place corner{std::int64_t{down} * m.tile_rows, std::int64_t{across} * m.tile_columns};
  return {corner, at_most(m.rows - corner.row, m.tile_rows),
          at_most(m.columns - corner.column, m.tile_columns), m.by_column ? down : across};
}

/// The units in one chunk of `UnitPass::split`.
inline constexpr int kSplitUnits = 32;

/// CPU: the most totals, of each kind, that a tile keeps side by side.
inline constexpr int kLanewiseTotals = 2048;
/// CPU: shorter rows are not worth a loop each, and go through those totals several at a time.
inline constexpr int kShortRow = 64;

struct UnitPass {
  Pass<kPair> tiles;  ///< Its chunks are tiles.
  Pass<kPair> split;  ///< Over the units that span several tiles, to combine their segments.
  const Matrix* matrices;
  double* partials;

  OPTIMCORE_DEVICE_INLINE double* partials_of(const Matrix& matrix, std::int64_t unit,
                                              int sums) const {
    return partials + (matrix.first_partial + unit * matrix.segments) * sums;
  }

  /// Hands on what one tile has found for a unit.
  template <class Finisher, std::size_t kSums>
  OPTIMCORE_DEVICE_INLINE void deliver(const Finisher& finish, const Matrix& matrix,
                                       std::uint32_t segment, std::int64_t unit,
                                       const std::array<double, kSums>& totals) const {
    if (matrix.segments == 1) return finish(unit, totals);
    double* to = partials_of(matrix, unit, kSums) + segment * kSums;
    for (std::size_t k = 0; k < kSums; ++k) to[k] = totals[k];
  }
};

}  // namespace optimcore::detail
