// Multi-tensor apply: the bodies of `map` and `reduce`, and macros that instantiate them.
#pragma once

#include "backend/cuda/drivers.h"
#include "backend/cuda/launch.cuh"
#include "backend/cuda/reduce.cuh"

namespace optimcore::detail::cuda {

template <class K>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    map_chunks(const K kernel, const Pass<K::kOperands> pass, bool backwards) {
  const std::uint32_t chunk = backwards ? pass.chunk_count - 1 - blockIdx.x : blockIdx.x;
  const std::uint32_t entry = entry_of(pass, chunk);
  if constexpr (K::kTallies) {
    const Tally tally(pass.tallies[0] != nullptr);
    if (!kernel.idle(entry)) {
      for_each_vector(kernel, pass, chunk_in(pass, entry, chunk), tally);
      if (tally.is_on()) tally.save(pass.tallies[0] + chunk, pass.tallies[1] + chunk);
    } else if (tally.is_on() && threadIdx.x == 0) {
      pass.tallies[0][chunk] = pass.tallies[1][chunk] = kIdleTally;
    }
  } else if (!kernel.idle(entry)) {
    for_each_vector(kernel, pass, chunk_in(pass, entry, chunk));
  }
}

template <class K>
void map(const K& kernel, const Pass<K::kOperands>& pass, bool backwards, void* stream) {
  launch(map_chunks<K>, {pass.chunk_count, stream}, kernel, pass, backwards);
}

template <class K>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    reduce_chunks(const K kernel, const Pass<K::kOperands> pass, const Sums sums) {
  std::array<double, K::kSums> totals;
  reduce_chunk(kernel, pass, sums, entry_of(pass, blockIdx.x), blockIdx.x, totals);
}

template <class K>
void reduce(const K& kernel, const Pass<K::kOperands>& pass, const Sums& sums, void* stream) {
  launch(reduce_chunks<K>, {pass.chunk_count, stream}, kernel, pass, sums);
}

#define OPTIMCORE_MAP(...) \
  template void map(const __VA_ARGS__&, const Pass<__VA_ARGS__::kOperands>&, bool, void*);
#define OPTIMCORE_REDUCE(...) \
  template void reduce(const __VA_ARGS__&, const Pass<__VA_ARGS__::kOperands>&, const Sums&, void*);

}  // namespace optimcore::detail::cuda
