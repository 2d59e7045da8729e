// The body of `reduce_units`, and a macro that instantiates it.
#pragma once

#include "backend/cuda/access.cuh"
#include "backend/cuda/accumulator.cuh"
#include "backend/cuda/drivers.h"
#include "backend/cuda/launch.cuh"

namespace optimcore::detail::cuda {

/// One block's tile. Its threads form teams, and each team takes whole rows.
template <class K, class At>
struct TileReducer {
  using Reducer = typename K::Reducer;
  using Totals = std::array<double, K::kSums>;

  const K& kernel;
  const UnitPass& pass;
  const TensorEntry<kPair>& operands;
  const Matrix& matrix;
  std::uint32_t entry;
  Tile tile;
  int team_size = 1 << matrix.team_shift;
  int teams = kThreads >> matrix.team_shift;
  int team = static_cast<int>(threadIdx.x) >> matrix.team_shift;
  int member = static_cast<int>(threadIdx.x) & (team_size - 1);
  int span = team_size * At::kWidth;

  OPTIMCORE_DEVICE_INLINE std::int64_t index(int row, int column) const {
    return (tile.corner.row + row) * matrix.columns + tile.corner.column + column;
  }

  OPTIMCORE_DEVICE_INLINE void reduce_rows() const {
    const auto constants = kernel.template constants<typename At::Real>(entry);
#pragma unroll 1
    for (int row = team; row - team < tile.rows; row += teams) {
      std::array<Accumulator<Reducer>, K::kSums> sums;
      const int end = row < tile.rows ? tile.columns : 0;
#pragma unroll 1
      for (int column = member * At::kWidth; column < end; column += span * At::kDepth) {
        kernel(At{operands, pass.tiles.stride_table, {index(row, column), span, column, span, end}},
               constants, sums);
      }
      Totals totals = totals_of(sums);
      if (teams == 1) {
        totals = block_reduce<Reducer>(totals);
      } else {
#pragma unroll
        for (int k = 0; k < K::kSums; ++k) totals[k] = warp_reduce<Reducer>(totals[k], team_size);
      }
      if (member == 0 && row < tile.rows) deliver(tile.corner.row + row, totals);
    }
  }

  /// `shared` has room for every thread's totals.
  OPTIMCORE_DEVICE_INLINE void reduce_columns(double (*shared)[kThreads * kVector]) const {
    const auto constants = kernel.template constants<typename At::Real>(entry);
#pragma unroll 1
    for (int first = 0; first < tile.columns; first += span) {
      std::array<Lanewise<Reducer, At::kWidth>, K::kSums> sums;
      const int column = first + member * At::kWidth;
      const int end = column < tile.columns ? tile.rows : 0;
#pragma unroll 1
      for (int row = team; row < end; row += teams * At::kDepth) {
        const ThreadRange range{index(row, column), teams * matrix.columns, row, teams, end};
        kernel(At{operands, pass.tiles.stride_table, range}, constants, sums);
      }
      if (first > 0) __syncthreads();
#pragma unroll
      for (int k = 0; k < K::kSums; ++k) {
#pragma unroll
        for (int i = 0; i < At::kWidth; ++i)
          shared[k][threadIdx.x * At::kWidth + i] = sums[k].places[i].total();
      }
      __syncthreads();
#pragma unroll 1
      for (int own = threadIdx.x; own < span && first + own < tile.columns; own += kThreads) {
        Totals totals{};
        for (int other = 0; other < teams; ++other) {
#pragma unroll
          for (int k = 0; k < K::kSums; ++k) {
            totals[k] = Reducer::combine(totals[k], shared[k][other * span + own]);
          }
        }
        deliver(tile.corner.column + first + own, totals);
      }
    }
  }

  OPTIMCORE_DEVICE_INLINE void deliver(std::int64_t unit, const Totals& totals) const {
    pass.deliver(kernel.finisher(entry), matrix, tile.segment, unit, totals);
  }
};

template <class K>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    reduce_tiles(const K kernel, const UnitPass pass) {
  __shared__ double shared[K::kSums][kThreads * kVector];
  const std::uint32_t entry = entry_of(pass.tiles, blockIdx.x);
  const Matrix& matrix = pass.matrices[entry];
  const Tile tile = tile_in(matrix, blockIdx.x - pass.tiles.first_chunk[entry]);
  const auto run = [&]<class At>(const TensorEntry<kPair>& operands, std::type_identity<At>) {
    const TileReducer<K, At> reducer{kernel, pass, operands, matrix, entry, tile};
    if (matrix.by_column) return reducer.reduce_columns(shared);
    reducer.reduce_rows();
  };
  with_access<K>(pass.tiles.entries[entry], matrix.columns % kVector == 0, run);
}

template <class K>
__global__ void combine_segments(const K kernel, const UnitPass pass) {
  using Reducer = typename K::Reducer;
  constexpr int kTeam = kThreads / kSplitUnits;
  const std::uint32_t entry = entry_of(pass.split, blockIdx.x);
  const Matrix& matrix = pass.matrices[entry];
  const std::int64_t unit =
      std::int64_t{blockIdx.x - pass.split.first_chunk[entry]} * kSplitUnits + threadIdx.x / kTeam;
  const int segments = unit < matrix.units() ? matrix.segments : 0;
  const double* partials = pass.partials_of(matrix, unit, K::kSums);
  std::array<double, K::kSums> totals{};
#pragma unroll
  for (int k = 0; k < K::kSums; ++k) {
#pragma unroll 4
    for (int segment = threadIdx.x % kTeam; segment < segments; segment += kTeam) {
      totals[k] = Reducer::combine(totals[k], partials[segment * K::kSums + k]);
    }
    totals[k] = warp_reduce<Reducer>(totals[k], kTeam);
  }
  if (segments > 0 && threadIdx.x % kTeam == 0) kernel.finisher(entry)(unit, totals);
}

template <class K>
void reduce_units(const K& kernel, const UnitPass& pass, void* stream) {
  launch(reduce_tiles<K>, {pass.tiles.chunk_count, stream}, kernel, pass);
  if (pass.split.chunk_count == 0) return;
  launch(combine_segments<K>, {pass.split.chunk_count, stream}, kernel, pass);
}

#define OPTIMCORE_REDUCE_UNITS(K) template void reduce_units(const K&, const UnitPass&, void*);

}  // namespace optimcore::detail::cuda
