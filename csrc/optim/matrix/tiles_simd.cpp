// The CPU's sums of squares along a tile's rows and columns, in one reading.
#include "backend/cpu/access.h"
#include "backend/cpu/accumulator.h"
#include "backend/kernel.h"
#include "optim/matrix/stack.h"

namespace optimcore::detail::cpu {
namespace OPTIMCORE_ISA {
namespace {

struct AddBothWays : Kernel {
  template <class At>
  OPTIMCORE_DEVICE_INLINE void operator()(const At& at, Nothing /*constants*/,
                                          Accumulator<SumSquares>& row,
                                          Lanewise<SumSquares>& columns) const {
    const auto g = load(at, 0);
    row.add(g);
    columns.add(g);
  }
};

OPTIMCORE_DEVICE_INLINE void sum_tile(const TilePass& pass, std::uint32_t entry,
                                      const StackTile& tile) {
  alignas(64) double totals[kLanewiseTotals + Floats::kCount];
  std::memset(totals, 0, (tile.columns + Floats::kCount) * sizeof(double));
  for (int i = 0; i < tile.rows; ++i) {
    Accumulator<SumSquares> row;
    Lanewise<SumSquares> columns{totals};
    const Chunk chunk{entry, tile.columns, tile.first + i * pass.stacks[entry].columns};
    for_each_vector(AddBothWays{}, pass.tiles, chunk, row, columns);
    tile.row_sums[i] = row.total();
  }
  std::memcpy(tile.column_sums, totals, tile.columns * sizeof(double));
}

}  // namespace
}  // namespace OPTIMCORE_ISA

template <Isa kIsa>
__attribute__((flatten)) void sum_tiles(const TilePass& pass, std::uint32_t begin,
                                        std::uint32_t end) {
  for (std::uint32_t chunk = begin, entry = entry_of(pass.tiles, begin); chunk < end; ++chunk) {
    while (chunk == pass.tiles.first_chunk[entry + 1]) ++entry;
    OPTIMCORE_ISA::sum_tile(pass, entry, pass.tile(entry, chunk));
  }
}

template void sum_tiles<Isa::OPTIMCORE_ISA>(const TilePass&, std::uint32_t, std::uint32_t);

}  // namespace optimcore::detail::cpu
