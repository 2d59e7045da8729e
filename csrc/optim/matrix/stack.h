// A weight as Adafactor sees it: a stack of matrices over its last two axes, in row-major order.
//
// Its *units* are the rows of all its matrices, and then their columns, and each has a statistic.
// Large matrices are cut into tiles. A tile adds up its squares both ways at once, and so leaves a
// *partial* sum for each unit that it touches. The units of tiny matrices, such as a convolution's,
// and of vectors read their few elements themselves.
#pragma once

#include "backend/cpu/isa.h"
#include "backend/divisor.h"
#include "backend/matrix.h"

namespace optimcore::detail {

/// Matrices with no longer side than this have no tiles, unless they are cut across ranks.
inline constexpr std::int64_t kTinySide = 16;

/// CUDA: each thread of a tile takes this many vectors of a row.
inline constexpr int kTileVectors = 2;
constexpr int tile_columns_each(bool is_double) { return kTileVectors * (is_double ? 2 : 4); }

/// How quickly an element's row and column can be found.
enum class StackForm : std::uint8_t {
  general,
  row_major,  ///< It is row-major, and its size is below 2^31.
  regular,    ///< So is this, and aligned vectors make up each row.
};

struct Stack {
  void* row_variances;  ///< Null for a vector. These two have the dtype that it is computed in.
  void* column_variances;
  double* weight_rms;  ///< Null unless it is kept.

  std::int64_t matrices, rows, columns;  ///< Of this rank's part.
  double whole_rows, whole_columns, whole_size;
  std::uint64_t by_rows, by_columns;  ///< Their reciprocals, for `divide`.
  /// Where its share of each kind of scratch starts. Row factors are counted in doubles too.
  std::int64_t first_partial, first_row_total, first_row_factor;
  StackForm form;
  Divisor quickly_by_rows, quickly_by_columns;  ///< Unset for the general form.
  std::uint32_t index_strides_at;               ///< As `ElementIndices::strides_at`.

  std::int32_t tile_rows, tile_columns;
  std::uint32_t tiles_down, tiles_across;  ///< Zero if it has no tiles.
  std::uint8_t team_shift;                 ///< As in `Matrix`.
  /// 1 or 3 for a convolution's filters of that side, if they have a loop of their own. Else 0.
  std::uint8_t filter_side;
  bool is_factored, is_double, is_cut;

  OPTIMCORE_DEVICE_INLINE bool is_tiled() const { return tiles_down > 0; }
  OPTIMCORE_DEVICE_INLINE bool is_empty() const { return matrices * rows * columns == 0; }
  OPTIMCORE_DEVICE_INLINE std::int64_t row_units() const {
    return is_factored ? matrices * rows : 0;
  }
  OPTIMCORE_DEVICE_INLINE std::int64_t column_units() const { return matrices * columns; }

  /// Where the partial sums of all rows start, for one column of tiles. And the other way round.
  OPTIMCORE_DEVICE_INLINE std::int64_t row_partials(std::uint32_t across) const {
    return first_partial + across * row_units();
  }
  OPTIMCORE_DEVICE_INLINE std::int64_t column_partials(std::uint32_t down) const {
    return row_partials(tiles_across) + down * column_units();
  }
};

struct StackTile {
  std::int64_t first;  ///< Its first element, in the stack.
  int rows, columns;
  double *row_sums, *column_sums;
};

/// The pass over the tiles. Its entries are the gradients, in row-major order.
struct TilePass {
  Pass<kPair> tiles;
  const Stack* stacks;
  double* partials;

  OPTIMCORE_DEVICE_INLINE StackTile tile(std::uint32_t entry, std::uint32_t chunk) const {
    const Stack& s = stacks[entry];
    const std::uint32_t number = chunk - tiles.first_chunk[entry];
    const std::uint32_t across = number % s.tiles_across, band = number / s.tiles_across;
    const std::uint32_t down = band % s.tiles_down;
    const std::int64_t matrix = band / s.tiles_down;
    const std::int64_t row = std::int64_t{down} * s.tile_rows;
    const std::int64_t column = std::int64_t{across} * s.tile_columns;
    return {(matrix * s.rows + row) * s.columns + column, at_most(s.rows - row, s.tile_rows),
            at_most(s.columns - column, s.tile_columns),
            partials + s.row_partials(across) + matrix * s.rows + row,
            partials + s.column_partials(down) + matrix * s.columns + column};
  }
};

namespace cpu {
template <Isa kIsa>
void sum_tiles(const TilePass& pass, std::uint32_t begin, std::uint32_t end);
}
namespace cuda {
void sum_tiles(const TilePass& pass, void* stream);
}

}  // namespace optimcore::detail
