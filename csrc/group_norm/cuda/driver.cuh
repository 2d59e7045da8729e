// Group norm's launches, for either direction. Each is compiled in a file of its own.
#pragma once

#include <set>

#include "backend/cuda/launch.cuh"
#include "group_norm/cuda/driver.h"
#include "group_norm/cuda/tile.cuh"

namespace optimcore::detail::cuda {

inline constexpr int kSummedChannels = 8;

/// Tiles are staged only where there are clusters, so no other GPU needs that code.
#if __CUDA_ARCH__ == 900
constexpr bool kCompilingForHopper = true;
#else
constexpr bool kCompilingForHopper = false;
#endif

/// The block adds up a few channels' sums over all samples and spans.
OPTIMCORE_DEVICE_INLINE void sum_channels(const GroupNormBackward& pass, int block,
                                          TwoSums* shared) {
  constexpr int kPhases = kThreads / kSummedChannels;
  const int phase = threadIdx.x / kSummedChannels;
  const int channel = block * kSummedChannels + threadIdx.x % kSummedChannels;
  const int channels = pass.tiling.channels;
  const std::int64_t rows = channel < channels ? pass.tiling.samples * pass.tiling.spans : 0;
  TwoSums total{};
  await_previous_grid();
#pragma unroll 4
  for (std::int64_t row = phase; row < rows; row += kPhases)
    total.add(pass.channel_sums[row * channels + channel]);
  shared[threadIdx.x] = total;
  __syncthreads();
  if (phase > 0 || channel >= channels) return;
#pragma unroll 8
  for (int other = 1; other < kPhases; ++other)
    total.add(shared[other * kSummedChannels + threadIdx.x]);
  pass.report_channel(channel, total);
}

/// The first `summing` blocks of a second visit add up channels, beside the work on the tiles.
template <class Direction, class DTypes, int kWidth, bool kChannelsLast, bool kStaged = false>
__global__ void __launch_bounds__(kThreads, kWidth > 1 ? kResidentBlocks : 2)
    visit_tiles(const __grid_constant__ Direction pass, const Visit visit, const unsigned summing) {
  __shared__ TileMemory<typename DTypes::Real> shared;
  if constexpr (Direction::kBackward) {
    if (blockIdx.x < summing) return sum_channels(pass, blockIdx.x, shared.strands);
  }
  if constexpr (kWidth > 1 && !Direction::kBackward) {
    // By a warp that has the least else to load.
    if (const int count = pass.tiling.prefetched; count > 0 && threadIdx.x / 32 == kThreads / 64)
      prefetch_by_warp(pass.entry, kInput, std::int64_t{blockIdx.x} * count, count, DTypes::kBytes);
  }
  // A second visit runs backwards, to start on what is still in the cache.
  const std::uint32_t number = visit.measures ? blockIdx.x : gridDim.x - 1 - blockIdx.x;
  if constexpr (!kStaged || kCompilingForHopper)
    TileVisitor<Direction, DTypes, kWidth, kChannelsLast, kStaged>(pass, number, shared).run(visit);
}

/// A warp adds up the partial sums of one group of one sample.
template <class Direction>
__global__ void reduce_partials(const __grid_constant__ Direction pass) {
  await_previous_grid();
  const std::int64_t number = (std::int64_t{blockIdx.x} * kThreads + threadIdx.x) / 32;
  if (number >= pass.tiling.samples * pass.tiling.groups) return;
  const int group = number % pass.tiling.groups;
  TwoSums* group_partials = pass.partials_of(number / pass.tiling.groups, group);
  const int count = pass.tiling.partials_of(group);
  TwoSums total{};
#pragma unroll 8
  for (int partial = threadIdx.x % 32; partial < count; partial += 32)
    total.add(group_partials[partial]);
  total = team_total(total, 32);
  if (threadIdx.x % 32 == 0) group_partials[0] = total;
}

template <class Direction, class DTypes, int kWidth>
inline constexpr bool kCanStage = gains_from_staging(Direction::kBackward, DTypes::kBytes);
template <class Direction, class DTypes>
inline constexpr bool kCanStage<Direction, DTypes, 1> = false;

/// The kernel, once it has been allowed more shared memory on the current device than the default.
template <auto kKernel>
auto with_room_to_stage() {
  // A span is rounded up by one position if its tile is this large.
  constexpr int kBytes = kMostStagedBytes + kCudaSlab * sizeof(float);
  thread_local std::set<int> allowed;
  int device = 0;
  check(cudaGetDevice(&device));
  if (!allowed.contains(device)) {
    check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes));
    allowed.insert(device);
  }
  return kKernel;
}

template <class Direction, class DTypes, int kWidth, bool kChannelsLast>
auto staged_or_not(const GroupTiling& tiling) {
  if constexpr (kCanStage<Direction, DTypes, kWidth>) {
    constexpr auto kStagedKernel = visit_tiles<Direction, DTypes, kWidth, kChannelsLast, true>;
    if (tiling.staged > 0) return with_room_to_stage<kStagedKernel>();
  }
  return visit_tiles<Direction, DTypes, kWidth, kChannelsLast>;
}

template <class Direction, class DTypes, int kWidth>
auto kernel_for(const GroupTiling& tiling) {
  if (tiling.channels_last) return staged_or_not<Direction, DTypes, kWidth, true>(tiling);
  if constexpr (kWidth > 1 && !Direction::kBackward) {
    if constexpr (DTypes::kBytes == 2) {
      if (tiling.width == kWideVector)
        return staged_or_not<Direction, DTypes, kWideVector, false>(tiling);
    }
  }
  return staged_or_not<Direction, DTypes, kWidth, false>(tiling);
}

template <class Direction>
auto tile_kernel(const Direction& pass) {
  using enum DType;
  const GroupTiling& tiling = pass.tiling;
  const DType dtype = pass.entry.dtype[kInput];
  if (dtype == float64) return kernel_for<Direction, UniformDTypes<float64>, 1>(tiling);
  if (tiling.width == 1) return kernel_for<Direction, MixedDTypes, 1>(tiling);
  if (dtype == float32) return kernel_for<Direction, UniformDTypes<float32>, kVector>(tiling);
  if (dtype == bfloat16) return kernel_for<Direction, UniformDTypes<bfloat16>, kVector>(tiling);
  return kernel_for<Direction, UniformDTypes<float16>, kVector>(tiling);
}

template <class Direction>
void group_norm(Direction pass, void* stream) {
  const GroupTiling& tiling = pass.tiling;
  const auto kernel = tile_kernel(pass);
  const auto tiles = static_cast<unsigned>(tiling.samples * tiling.tiles_per_sample());
  const bool writes = pass.entry.data[kOutput] != nullptr || !Direction::kBackward;
  const bool at_once = tiling.takes_one_visit();
  const bool dependent = capabilities_of(kernel).dependent_launch;
  const unsigned second = writes && !at_once ? tiles : 0;
  unsigned summing = 0;
  if constexpr (Direction::kBackward) {
    if (pass.channel_sums != nullptr) summing = (tiling.channels - 1) / kSummedChannels + 1;
  }
  const unsigned cluster = tiling.clustered ? tiling.spans : 1;
  const std::size_t staged = tiling.staged * (Direction::kBackward ? 2 : 1);
  if (tiles > 0)
    launch(kernel, {tiles, stream, staged, dependent && !tiling.launches_late, cluster}, pass,
           Visit{true, writes && at_once}, 0);
  // With more partial sums for each thread, every block adding them up costs more than a launch.
  if (second > 0 && tiling.max_partials > kPartialsInFlight << tiling.group_team_shift) {
    const auto blocks =
        static_cast<unsigned>((tiling.samples * tiling.groups * 32 - 1) / kThreads + 1);
    launch(reduce_partials<Direction>, {blocks, stream, 0, dependent}, pass);
    pass.reduced = true;
  }
  if (summing + second > 0)
    launch(kernel, {summing + second, stream, 0, dependent}, pass, Visit{false, true}, summing);
}

}  // namespace optimcore::detail::cuda
