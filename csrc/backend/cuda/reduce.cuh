// A block's part in reducing an entry.
#pragma once

#include "backend/cuda/access.cuh"
#include "backend/cuda/accumulator.cuh"

namespace optimcore::detail::cuda {

/// Reduces one chunk. The block that finishes an entry last combines all its chunks, in their own
/// order, into `sums.per_entry` and `totals`, and returns true.
template <class K, class... More>
OPTIMCORE_DEVICE_INLINE bool reduce_chunk(const K& kernel, const Pass<K::kOperands>& pass,
                                          const Sums& sums, std::uint32_t entry,
                                          std::uint32_t chunk, std::array<double, K::kSums>& totals,
                                          More&... more) {
  using Reducer = typename K::Reducer;
  std::array<Accumulator<Reducer>, K::kSums> mine;
  if (!kernel.idle(entry))
    for_each_vector(kernel, pass, chunk_in(pass, entry, chunk), mine, more...);

  const std::uint32_t first = pass.first_chunk[entry];
  const std::uint32_t chunks = pass.first_chunk[entry + 1] - first;
  double* per_entry = sums.per_entry + std::size_t{entry} * K::kSums;
  double* out = chunks == 1 ? per_entry : sums.per_chunk + std::size_t{chunk} * K::kSums;
  totals = block_reduce<Reducer>(totals_of(mine));
#pragma unroll
  for (int k = 0; k < K::kSums; ++k) {
    if (threadIdx.x == 0) out[k] = totals[k];
  }
  if (chunks == 1) return true;

  bool last = false;
  if (threadIdx.x == 0) {
    __threadfence();
    // Wraps to zero on the last arrival, ready for another pass.
    last = atomicInc(sums.arrivals + entry, chunks - 1) == chunks - 1;
    if (last) __threadfence();
  }
  if (__syncthreads_or(last) == 0) return false;
  totals = reduce_array<Reducer, K::kSums>(sums.per_chunk + std::size_t{first} * K::kSums, chunks);
#pragma unroll
  for (int k = 0; k < K::kSums; ++k) {
    if (threadIdx.x == 0) per_entry[k] = totals[k];
  }
  return true;
}

}  // namespace optimcore::detail::cuda
