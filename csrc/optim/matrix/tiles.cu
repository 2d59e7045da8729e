// CUDA's sums of squares along a tile's rows and columns, in one reading. A block's threads form
// teams within a warp, and each team takes whole rows of the tile.
//
// The sums are in float32, with at most 12 roundings on the way to any of them, and in one order
// for all layouts. A tile whose squares do not fit float32's range is summed again in double.
#include "backend/cuda/access.cuh"
#include "backend/cuda/accumulator.cuh"
#include "backend/cuda/launch.cuh"
#include "backend/kernel.h"
#include "optim/matrix/stack.h"

namespace optimcore::detail::cuda {
namespace {

constexpr int kWarps = kThreads / 32, kWidestTile = 32 * tile_columns_each(false);
using WarpSums = double[kWarps][kWidestTile];

/// Whether a nonzero value has a square that float32 cannot hold in full.
template <int N>
OPTIMCORE_DEVICE_INLINE bool has_tiny(Lanes<float, N> x) {
  return any(each_lane<N>([&](int i) { return x.v[i] != 0 && ::fabsf(x.v[i]) < 0x1p-63F; }));
}

/// Sums in the arithmetic of `T`. All threads return whether that had the range for it.
template <class T, class At>
OPTIMCORE_DEVICE_INLINE bool sum_tile(const TilePass& pass, const TensorEntry<kPair>& grad,
                                      const Stack& stack, const StackTile& tile, WarpSums& shared) {
  constexpr int kEach = tile_columns_each(kIsDouble<At>), kAccesses = kEach / At::kWidth;
  constexpr bool kIsNarrow = sizeof(T) == sizeof(float);
  const int team_size = 1 << stack.team_shift, teams = kThreads >> stack.team_shift;
  const int team = threadIdx.x >> stack.team_shift, member = threadIdx.x & (team_size - 1);
  const std::int64_t columns = stack.columns;
  // A thread has the columns that vectors would give it, whether or not the layout allows those.
  const int run = At::kWidth > 1 || columns % kVector == 0 ? kEach / kTileVectors : 1;
  const auto column_of = [&](int i) { return (i / run * team_size + member) * run + i % run; };

  T column_sums[kEach] = {};
  bool is_out_of_range = false;
#pragma unroll 1
  for (int row = team; row - team < tile.rows; row += teams * At::kDepth) {
    // A thread beyond an edge reads the tile's first element, as a branch would hold up the loads.
    typename At::V g[kAccesses];
    bool is_inside[kAccesses];
#pragma unroll
    for (int v = 0; v < kAccesses; ++v) {
      const int column = column_of(v * At::kWidth);
      is_inside[v] = row < tile.rows && column < tile.columns;
      const std::int64_t first = tile.first + (is_inside[v] ? row * columns + column : 0);
      const ThreadRange range{first, teams * columns, row, teams, is_inside[v] ? tile.rows : 0};
      g[v] = load(At{grad, pass.tiles.stride_table, range}, 0);
    }
    const auto element = [&](int d, int i) {
      return is_inside[i / At::kWidth] ? g[i / At::kWidth].v[d * At::kWidth + i % At::kWidth] : 0;
    };
    T least = kInfinity;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const T part = sum_of_squares<T>(each_lane<At::kDepth>([&](int d) { return element(d, i); }));
      column_sums[i] += part;
      if constexpr (kIsNarrow) least = ::fminf(least, part);
    }
#pragma unroll
    for (int d = 0; d < At::kDepth; ++d) {
      const auto half = [&](int first) {
        return sum_of_squares<T>(
            each_lane<kEach / 2>([&](int i) { return element(d, first + i); }));
      };
      const T part = half(0) + half(kEach / 2);
      const T row_sum = warp_reduce<Sum>(part, team_size);
      if (member == 0 && row + d * teams < tile.rows) tile.row_sums[row + d * teams] = row_sum;
      if constexpr (kIsNarrow) least = ::fminf(least, part);
    }
    if constexpr (kIsNarrow) {
      // Sums that small are usually of zeros.
#pragma unroll
      for (int v = 0; v < kAccesses; ++v) {
        if (least < kLeastFloatSum) is_out_of_range |= is_inside[v] && has_tiny(g[v]);
      }
    }
  }

#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if constexpr (kIsNarrow) is_out_of_range |= column_sums[i] > kLargestFloatSum;
    double sum = column_sums[i];
    for (int distance = 16; distance >= team_size; distance /= 2)
      sum += __shfl_xor_sync(~0U, sum, distance);
    if (threadIdx.x % 32 < team_size) shared[threadIdx.x / 32][column_of(i)] = sum;
  }
  if (__syncthreads_or(is_out_of_range) != 0) return false;
  if (threadIdx.x < tile.columns) {
    double sum = shared[0][threadIdx.x];
    for (int warp = 1; warp < kWarps; ++warp) sum += shared[warp][threadIdx.x];
    tile.column_sums[threadIdx.x] = sum;
  }
  return true;
}

/// It needs more registers than `kResidentBlocks` would leave it.
__global__ void __launch_bounds__(kThreads, 3) sum_tiles_both_ways(const TilePass pass) {
  __shared__ WarpSums shared;
  const std::uint32_t entry = entry_of(pass.tiles, blockIdx.x);
  const Stack& stack = pass.stacks[entry];
  const StackTile tile = pass.tile(entry, blockIdx.x);
  const TensorEntry<kPair>& listed = pass.tiles.entries[entry];
  bool is_done = false;
  with_access<Kernel>(listed, stack.columns % kVector == 0,
                      [&]<class At>(const TensorEntry<kPair>& grad, std::type_identity<At>) {
                        is_done = sum_tile<typename At::Real, At>(pass, grad, stack, tile, shared);
                      });
  if (!is_done)
    sum_tile<double, Access<MixedDTypes, kPair, 1, 2>>(pass, listed, stack, tile, shared);
}

}  // namespace

void sum_tiles(const TilePass& pass, void* stream) {
  launch(sum_tiles_both_ways, {pass.tiles.chunk_count, stream}, pass);
}

}  // namespace optimcore::detail::cuda
