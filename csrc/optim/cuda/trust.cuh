// The bodies of what optim/cuda/trust.h declares.
#pragma once

#include <algorithm>
#include <map>

#include "backend/cuda/launch.cuh"
#include "backend/cuda/reduce.cuh"
#include "optim/cuda/trust.h"

namespace optimcore::detail::cuda {

inline constexpr std::size_t kTileBytes = kTile * sizeof(float);
/// In elements. More would push the weights, which are read again, out of the L2 cache.
inline constexpr int kPrefetchedOfTile = 1024;
// A signal only ever rises. One that is ready carries the ratio, which is not negative, as a float.
inline constexpr std::uint32_t kAbandoned = 1;
inline constexpr std::uint32_t kReady = 1U << 31;

/// The signal, unless it is too late. Once one block has given up, the entry's others do not wait.
OPTIMCORE_DEVICE_INLINE std::uint32_t await_ratio(std::uint32_t* signal) {
  const long long deadline = clock64() + kMaxWaitCycles;
  for (;;) {
    const std::uint32_t seen = *static_cast<volatile std::uint32_t*>(signal);
    if (seen != 0) return seen;
    if (clock64() > deadline) return atomicMax(signal, kAbandoned);
    __nanosleep(100);
  }
}

/// Memory would be idle while an entry's blocks wait, so each prefetches the start of the tile that
/// will take its place. A warp takes one operand, and the first is left to do the waiting.
template <int N>
OPTIMCORE_DEVICE_INLINE void prefetch_successor(const Pass<N>& pass, std::int64_t capacity) {
  const auto next = static_cast<std::uint32_t>(blockIdx.x + capacity / kTile);
  const int operand = static_cast<int>(threadIdx.x / 32) - 1;
  if (next >= pass.chunk_count || operand < 0 || operand >= N) return;
  const Chunk chunk = chunk_in(pass, entry_of(pass, next), next);
  const TensorEntry<N>& entry = pass.entries[chunk.entry];
  if (!entry.dense || entry.data[operand] == nullptr) return;
  prefetch_by_warp(entry, operand, chunk.begin, at_most(chunk.count, kPrefetchedOfTile),
                   size_of(entry.dtype[operand]));
}

template <class Rule>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    advance_and_finish(const TrustStep<Rule> step, const OnChipScratch scratch) {
  using Options = typename Rule::Options;
  extern __shared__ float4 shared[];
  __shared__ double ratio, lr;
  __shared__ alignas(Options) char room[sizeof(Options)];
  const std::uint32_t entry = entry_of(step.pass, blockIdx.x);
  if (step.advance.idle(entry)) return;
  // Fetched now, because all the entry's blocks will be waiting for the one that needs them.
  Options& options = *reinterpret_cast<Options*>(room);
  if (threadIdx.x == kThreads - 1) {
    options = step.trust_ratio.groups[step.trust_ratio.params[entry].group];
    lr = read(options.lr);
  }
  float* tile = reinterpret_cast<float*>(shared);
  std::array<double, 2> squares;
  const bool last =
      reduce_chunk(step.advance, step.pass, step.sums, entry, blockIdx.x, squares, tile);

  const bool fits = fits_on_chip(step.pass.entries[entry], scratch.capacity);
  // LARS reads its momentum only after the wait, and prefetching slows it down.
  if (AdvancesFirst<Rule> && fits) prefetch_successor(step.pass, scratch.capacity);
  std::uint32_t signal = 0;
  if (threadIdx.x == 0 && last) {
    step.trust_ratio.ratios[entry] = ratio = TrustRatio<Rule>::ratio(options, lr, squares.data());
    signal = kReady | __float_as_uint(static_cast<float>(ratio));
    atomicMax(scratch.counters + 1 + entry, signal);
  } else if (threadIdx.x == 0 && fits) {
    signal = await_ratio(scratch.counters + 1 + entry);
    ratio = __uint_as_float(signal & ~kReady);
    if (signal < kReady) scratch.deferred[atomicAdd(scratch.counters, 1)] = blockIdx.x;
  }
  if (!fits || __syncthreads_or(signal >= kReady) == 0) return;
  const Finish<Rule, FullPrecision, true> finish{{{}, step.finish.coefficients}, {&ratio, 0}};
  for_each_vector(finish, step.pass, chunk_in(step.pass, entry, blockIdx.x), tile);
}

template <class Rule>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    finish_deferred(const TrustStep<Rule> step, const OnChipScratch scratch) {
  for (std::uint32_t i = blockIdx.x; i < *scratch.counters; i += gridDim.x) {
    const std::uint32_t chunk = scratch.deferred[i];
    for_each_vector(step.finish, step.pass, chunk_in(step.pass, entry_of(step.pass, chunk), chunk));
  }
}

template <class Rule>
std::int64_t on_chip_capacity() {
  thread_local std::map<int, std::int64_t> known;
  int device = 0;
  check(cudaGetDevice(&device));
  if (const auto found = known.find(device); found != known.end()) return found->second;
  const auto kernel = advance_and_finish<Rule>;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kTileBytes));
  const int blocks = resident_blocks(reinterpret_cast<const void*>(kernel), kTileBytes);
  // Some blocks must be free to stream while the others wait, and a lone one cannot hide latency.
  const int waiting = blocks > 1 ? current_gpu().processors * blocks * 7 / 8 : 0;
  return known[device] = std::int64_t{waiting} * kTile;
}

template <class Rule>
void step_on_chip(const TrustStep<Rule>& step, const OnChipScratch& scratch, void* stream) {
  const std::uint32_t chunks = step.pass.chunk_count;
  launch(advance_and_finish<Rule>, {chunks, stream, kTileBytes}, step, scratch);
  if (chunks == step.pass.entry_count) return;  // Nobody waited.
  const auto blocks =
      static_cast<unsigned>(std::min<std::int64_t>(chunks, scratch.capacity / kTile));
  launch(finish_deferred<Rule>, {blocks, stream}, step, scratch);
}

}  // namespace optimcore::detail::cuda
