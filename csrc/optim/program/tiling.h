// How a pass walks over a domain. It takes a *batch* of consecutive numbers at a time, which is
// what one register of the interpreter holds. A *chunk* of batches is the work of a warp or a
// thread.
//
// A pass that reduces along an axis has tiles for chunks. A batch is then a part of one row, or
// several whole rows, or several whole matrices, so that each place in it keeps its column.
#pragma once

#include "backend/matrix.h"

namespace optimcore::detail::program {

/// CUDA: a thread reads this many adjacent float32 values at once.
inline constexpr int kVectorLanes = 8;

/// One chunk. Only a tile has the members from `width` on.
struct Walk {
  std::int64_t first, step;
  int batches, length, last_length;

  int width = 0;                                       ///< Of a row's part.
  int rows_in_matrix = 0;                              ///< Of those in a batch.
  int matrices = 0;                                    ///< In a batch.
  std::int64_t row_partials = 0, column_partials = 0;  ///< Where its own start, in their arrays.
};

/// One domain of one tensor, as a stack of matrices. The rows of a weight, say, are one matrix with
/// a row for each matrix of the weight.
struct View {
  std::int64_t matrices, rows, columns;
  std::uint64_t by_rows, by_columns;  ///< Their reciprocals, for `divide`.
  std::int32_t tile_matrices, tile_rows, tile_columns, batch_rows;
  std::uint32_t tiles_down, tiles_across;  ///< Of each matrix.

  static View of(std::int64_t matrices, std::int64_t rows, std::int64_t columns, int batch);

  constexpr std::int64_t size() const { return matrices * rows * columns; }
  std::int64_t tile_count() const;

  /// A reduction along an axis has this many results, and as many partial ones for each of `parts`.
  constexpr std::int64_t units(bool of_rows) const { return matrices * (of_rows ? rows : columns); }
  constexpr std::uint32_t parts(bool of_rows) const { return of_rows ? tiles_across : tiles_down; }

  OPTIMCORE_DEVICE_INLINE Walk chunk(std::uint32_t number, int batch, int batches) const {
    const std::int64_t first = std::int64_t{number} * batch * batches;
    const int count = at_most(size() - first, batch * batches), taken = (count - 1) / batch + 1;
    return {first, batch, taken, batch, count - (taken - 1) * batch};
  }

  OPTIMCORE_DEVICE_INLINE Walk tile(std::uint32_t number) const {
    const std::uint32_t across = number % tiles_across, band = number / tiles_across;
    const std::uint32_t down = band % tiles_down;
    const std::int64_t matrix = std::int64_t{band / tiles_down} * tile_matrices;
    const std::int64_t row = std::int64_t{down} * tile_rows;
    const std::int64_t column = std::int64_t{across} * tile_columns;
    const int width = at_most(columns - column, tile_columns);
    const int stacked = at_most(matrices - matrix, tile_matrices);
    const int height = at_most(rows - row, tile_rows), batches = (height - 1) / batch_rows + 1;
    return {(matrix * rows + row) * columns + column,
            batch_rows * columns,
            batches,
            stacked * batch_rows * width,
            stacked * (height - (batches - 1) * batch_rows) * width,
            width,
            batch_rows,
            stacked,
            across * units(true) + matrix * rows + row,
            down * units(false) + matrix * columns + column};
  }
};

}  // namespace optimcore::detail::program
