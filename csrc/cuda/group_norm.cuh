// Group norm's launches, for either direction. Each is compiled in a file of its own.
#pragma once

#include "cuda/group_norm.h"
#include "cuda/group_tile.cuh"
#include "cuda/launch.cuh"

namespace optimcore::detail::cuda {

/// With more slots in a group, every block adding them up for itself costs more than a launch.
inline constexpr int kMostUnfoldedSlots = 32;

template <class Direction, class Row, int kWidth, bool kChannelsLast>
__global__ void __launch_bounds__(kThreads, kWidth == kVector ? kResidentBlocks : 2)
    visit_tiles(const __grid_constant__ Direction pass, const Visit visit) {
  __shared__ TileMemory<typename Row::Real> shared;
  if (!visit.writes) allow_next_launch();
  // A second visit runs backwards, to start on what is still in the cache.
  const std::uint32_t number = visit.measures ? blockIdx.x : gridDim.x - 1 - blockIdx.x;
  TileVisitor<Direction, Row, kWidth, kChannelsLast>(pass, number, shared).run(visit);
}

/// A warp adds up the slots of one group of one sample.
template <class Direction>
__global__ void fold_slots(const __grid_constant__ Direction pass) {
  allow_next_launch();
  await_earlier_launch();
  const std::int64_t number = (std::int64_t{blockIdx.x} * kThreads + threadIdx.x) / 32;
  if (number >= pass.tiling.samples * pass.tiling.groups) return;
  const int group = number % pass.tiling.groups;
  TwoSums* slots = pass.slots_of(number / pass.tiling.groups, group);
  const int count = pass.tiling.slots_of(group);
  TwoSums total{};
#pragma unroll 8
  for (int slot = threadIdx.x % 32; slot < count; slot += 32) total.add(slots[slot]);
  total = {warp_fold<Sum>(total.first), warp_fold<Sum>(total.second)};
  if (threadIdx.x % 32 == 0) slots[0] = total;
}

inline constexpr int kSummedChannels = 8;

/// A block adds up a few channels over all samples and spans.
template <class Direction>
__global__ void sum_channels(const __grid_constant__ Direction pass) {
  constexpr int kPhases = kThreads / kSummedChannels;
  __shared__ TwoSums shared[kPhases][kSummedChannels];
  await_earlier_launch();
  const int own = threadIdx.x % kSummedChannels;
  const int phase = threadIdx.x / kSummedChannels;
  const int channel = blockIdx.x * kSummedChannels + own;
  const int channels = pass.tiling.channels;
  const std::int64_t rows = channel < channels ? pass.tiling.samples * pass.tiling.spans : 0;
  TwoSums total{};
#pragma unroll 8
  for (std::int64_t row = phase; row < rows; row += kPhases)
    total.add(pass.channel_sums[row * channels + channel]);
  shared[phase][own] = total;
  __syncthreads();
  if (phase > 0 || channel >= channels) return;
  for (int other = 1; other < kPhases; ++other) total.add(shared[other][own]);
  pass.report_channel(channel, total);
}

template <class Direction>
auto tile_kernel(const Direction& pass) {
  void (*kernel)(Direction, Visit) = nullptr;
  const auto choose = [&]<class Row, int kWidth>() {
    kernel = pass.tiling.channels_last ? visit_tiles<Direction, Row, kWidth, true>
                                       : visit_tiles<Direction, Row, kWidth, false>;
  };
  using enum DType;
  const DType dtype = pass.item.dtype[kInput];
  if (dtype == float64) {
    choose.template operator()<UniformRow<float64>, 1>();
  } else if (!pass.tiling.vectors) {
    choose.template operator()<MixedRow, 1>();
  } else if (dtype == float32) {
    choose.template operator()<UniformRow<float32>, kVector>();
  } else if (dtype == bfloat16) {
    choose.template operator()<UniformRow<bfloat16>, kVector>();
  } else {
    choose.template operator()<UniformRow<float16>, kVector>();
  }
  return kernel;
}

template <class Direction>
void group_norm(Direction pass, void* stream) {
  const GroupTiling& tiling = pass.tiling;
  const auto kernel = tile_kernel(pass);
  const auto tiles = static_cast<unsigned>(tiling.samples * tiling.tiles_per_sample());
  const bool writes = pass.item.data[kOutput] != nullptr || !Direction::kBackward;
  const bool at_once = tiling.slots == 1;
  const bool early = tiles > 0 && can_start_early(kernel);
  if (tiles > 0) launch(kernel, {tiles, stream}, pass, Visit{true, writes && at_once});
  if (tiles > 0 && writes && !at_once) {
    if (tiling.slots > kMostUnfoldedSlots) {
      const auto blocks =
          static_cast<unsigned>((tiling.samples * tiling.groups * 32 - 1) / kThreads + 1);
      launch(fold_slots<Direction>, {blocks, stream, 0, early}, pass);
      pass.folded = true;
    }
    launch(kernel, {tiles, stream, 0, early}, pass, Visit{false, true});
  }
  if constexpr (Direction::kBackward) {
    const unsigned blocks = (tiling.channels - 1) / kSummedChannels + 1;
    if (pass.channel_sums != nullptr)
      launch(sum_channels<Direction>, {blocks, stream, 0, early}, pass);
  }
}

}  // namespace optimcore::detail::cuda
