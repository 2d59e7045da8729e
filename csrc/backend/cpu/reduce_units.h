// The body of `reduce_tiles`, and a macro that instantiates it.
#pragma once

#include "backend/cpu/access.h"
#include "backend/cpu/accumulator.h"
#include "backend/cpu/simd_loops.h"

namespace optimcore::detail::cpu {
namespace OPTIMCORE_ISA {

template <class K>
class TileReducer {
 public:
  OPTIMCORE_DEVICE_INLINE TileReducer(const K& kernel, const UnitPass& pass, std::uint32_t entry,
                                      std::uint32_t number)
      : kernel_(kernel),
        pass_(pass),
        entry_(entry),
        matrix_(pass.matrices[entry]),
        tile_(tile_in(matrix_, number)) {}

  OPTIMCORE_DEVICE_INLINE void run() {
    if (matrix_.by_column || matrix_.columns < kShortRow) return run_lanewise();
    const auto finish = kernel_.finisher(entry_);
    for (int row = 0; row < tile_.rows; ++row) {
      std::array<Accumulator<Reducer>, K::kSums> sums;
      for_each_vector(kernel_, pass_.tiles, rows_from(row, 1), sums);
      Totals totals{};
      OPTIMCORE_UNROLL
      for (int k = 0; k < K::kSums; ++k) totals[k] = sums[k].total();
      pass_.deliver(finish, matrix_, tile_.segment, tile_.corner.row + row, totals);
    }
  }

 private:
  using Reducer = typename K::Reducer;
  using Totals = std::array<double, K::kSums>;

  /// Several rows are one run only if the tile is as wide as the matrix.
  OPTIMCORE_DEVICE_INLINE Chunk rows_from(int row, int count) const {
    return {entry_, count * tile_.columns,
            (tile_.corner.row + row) * matrix_.columns + tile_.corner.column};
  }

  /// Lays runs of whole rows over each other, and then reads the units off what is left.
  OPTIMCORE_DEVICE_INLINE void run_lanewise() {
    const int width = tile_.columns;
    const int fitting = width == matrix_.columns ? kLanewiseTotals / (width + (width == 0)) : 1;
    const int depth = fitting < tile_.rows ? fitting : tile_.rows;
    alignas(64) double totals[K::kSums][kLanewiseTotals + Floats::kCount];
    for (auto& kind : totals)
      std::memset(kind, 0, ((depth + (depth == 0)) * width + Floats::kCount) * sizeof(double));
    for (int row = 0; row < tile_.rows; row += depth) {
      std::array<Lanewise<Reducer>, K::kSums> sums;
      OPTIMCORE_UNROLL
      for (int k = 0; k < K::kSums; ++k) sums[k].totals = totals[k];
      for_each_vector(kernel_, pass_.tiles,
                      rows_from(row, depth < tile_.rows - row ? depth : tile_.rows - row), sums);
    }

    const bool by_column = matrix_.by_column;
    const int units = by_column ? width : tile_.rows;
    const int length = by_column ? depth : width;
    const int step = by_column ? width : 1;
    const std::int64_t first = by_column ? tile_.corner.column : tile_.corner.row;
    const auto finish = kernel_.finisher(entry_);
    for (int unit = 0, start = 0; unit < units; ++unit, start += by_column ? 1 : width) {
      Totals sum{};
      for (int i = 0; i < length; ++i) {
        OPTIMCORE_UNROLL
        for (int k = 0; k < K::kSums; ++k) sum[k] += totals[k][start + i * step];
      }
      pass_.deliver(finish, matrix_, tile_.segment, first + unit, sum);
    }
  }

  const K& kernel_;
  const UnitPass& pass_;
  const std::uint32_t entry_;
  const Matrix matrix_;
  const Tile tile_;
};
}  // namespace OPTIMCORE_ISA

template <Isa kIsa, class K>
__attribute__((flatten)) void reduce_tiles(const K& kernel, const UnitPass& pass,
                                           std::uint32_t begin, std::uint32_t end) {
  static_assert(K::Reducer::kCombine == Totals::Combine::sum);
  const std::uint32_t* first = pass.tiles.first_chunk;
  for (std::uint32_t tile = begin, entry = entry_of(pass.tiles, begin); tile < end; ++tile) {
    while (tile == first[entry + 1]) ++entry;
    OPTIMCORE_ISA::TileReducer<K>(kernel, pass, entry, tile - first[entry]).run();
  }
}

#define OPTIMCORE_REDUCE_UNITS(K) \
  template void reduce_tiles<Isa::OPTIMCORE_ISA>(const K&, const UnitPass&, uint32_t, uint32_t);

}  // namespace optimcore::detail::cpu
