// CUDA's sums of squares along a tile's rows and columns, in one reading. A block's threads form
// teams within a warp, and each team takes whole rows of the tile.
#include "backend/cuda/access.cuh"
#include "backend/cuda/accumulator.cuh"
#include "backend/cuda/launch.cuh"
#include "backend/kernel.h"
#include "optim/matrix/stack.h"

namespace optimcore::detail::cuda {
namespace {

constexpr int kWarps = kThreads / 32, kWidestTile = 32 * kVector * kTileVectors;
using WarpSums = double[kWarps][kWidestTile];

template <class At>
OPTIMCORE_DEVICE_INLINE void sum_tile(const TilePass& pass, const TensorEntry<kPair>& grad,
                                      const Stack& stack, const StackTile& tile, WarpSums& shared) {
  const int team_size = 1 << stack.team_shift, teams = kThreads >> stack.team_shift;
  const int team = threadIdx.x >> stack.team_shift, member = threadIdx.x & (team_size - 1);
  const auto column_of = [&](int vector) { return (vector * team_size + member) * At::kWidth; };
  const std::int64_t columns = stack.columns;

  double column_sums[kTileVectors][At::kWidth] = {};
#pragma unroll 1
  for (int row = team; row - team < tile.rows; row += teams * At::kDepth) {
    // A thread beyond an edge reads the tile's first element, as a branch would hold up the loads.
    typename At::V g[kTileVectors];
    bool is_inside[kTileVectors];
#pragma unroll
    for (int v = 0; v < kTileVectors; ++v) {
      is_inside[v] = row < tile.rows && column_of(v) < tile.columns;
      const std::int64_t first = tile.first + (is_inside[v] ? row * columns + column_of(v) : 0);
      const ThreadRange range{first, teams * columns, row, teams, is_inside[v] ? tile.rows : 0};
      g[v] = load(At{grad, pass.tiles.stride_table, range}, 0);
    }
#pragma unroll
    for (int d = 0; d < At::kDepth; ++d) {
      double row_sum = 0;
#pragma unroll
      for (int i = 0; i < kTileVectors * At::kWidth; ++i) {
        const int v = i / At::kWidth, lane = i % At::kWidth;
        const double x = is_inside[v] ? g[v].v[d * At::kWidth + lane] : 0;
        row_sum = SumSquares::absorb(row_sum, x);
        column_sums[v][lane] = SumSquares::absorb(column_sums[v][lane], x);
      }
      row_sum = warp_reduce<Sum>(row_sum, team_size);
      if (member == 0 && row + d * teams < tile.rows) tile.row_sums[row + d * teams] = row_sum;
    }
  }

#pragma unroll
  for (int i = 0; i < kTileVectors * At::kWidth; ++i) {
    double sum = column_sums[i / At::kWidth][i % At::kWidth];
    for (int distance = 16; distance >= team_size; distance /= 2)
      sum += __shfl_xor_sync(~0U, sum, distance);
    if (threadIdx.x % 32 < team_size)
      shared[threadIdx.x / 32][column_of(i / At::kWidth) + i % At::kWidth] = sum;
  }
  __syncthreads();
  if (threadIdx.x >= tile.columns) return;
  double sum = 0;
  for (int warp = 0; warp < kWarps; ++warp) sum += shared[warp][threadIdx.x];
  tile.column_sums[threadIdx.x] = sum;
}

/// It needs more registers than `kResidentBlocks` would leave it.
__global__ void __launch_bounds__(kThreads, 3) sum_tiles_both_ways(const TilePass pass) {
  __shared__ WarpSums shared;
  const std::uint32_t entry = entry_of(pass.tiles, blockIdx.x);
  const Stack& stack = pass.stacks[entry];
  const StackTile tile = pass.tile(entry, blockIdx.x);
  with_access<Kernel>(pass.tiles.entries[entry], stack.columns % kVector == 0,
                      [&]<class At>(const TensorEntry<kPair>& grad, std::type_identity<At>) {
                        sum_tile<At>(pass, grad, stack, tile, shared);
                      });
}

}  // namespace

void sum_tiles(const TilePass& pass, void* stream) {
  launch(sum_tiles_both_ways, {pass.tiles.chunk_count, stream}, pass);
}

}  // namespace optimcore::detail::cuda
