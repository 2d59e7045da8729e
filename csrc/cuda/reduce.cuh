// A block's part in reducing an item.
#pragma once

#include "cuda/access.cuh"
#include "cuda/accumulator.cuh"

namespace optimcore::detail::cuda {

/// Reduces one chunk. The block that finishes an item last combines all its chunks, in their own
/// order, into `sums.per_item` and `totals`, and returns true.
template <class K, class... More>
OPTIMCORE_KERNEL bool reduce_chunk(const K& kernel, const Pass<K::kOperands>& pass,
                                   const Sums& sums, std::uint32_t item, std::uint32_t chunk,
                                   std::array<double, K::kSums>& totals, More&... more) {
  using Reducer = typename K::Reducer;
  std::array<Accumulator<Reducer>, K::kSums> mine;
  if (!kernel.idle(item)) sweep(kernel, pass, chunk_in(pass, item, chunk), mine, more...);

  const std::uint32_t first = pass.first_chunk[item];
  const std::uint32_t chunks = pass.first_chunk[item + 1] - first;
  double* per_item = sums.per_item + std::size_t{item} * K::kSums;
  double* out = chunks == 1 ? per_item : sums.per_chunk + std::size_t{chunk} * K::kSums;
#pragma unroll
  for (int k = 0; k < K::kSums; ++k) {
    totals[k] = block_fold<Reducer>(mine[k].total);
    if (threadIdx.x == 0) out[k] = totals[k];
  }
  if (chunks == 1) return true;

  bool last = false;
  if (threadIdx.x == 0) {
    __threadfence();
    // Wraps to zero on the last arrival, ready for another pass.
    last = atomicInc(sums.arrivals + item, chunks - 1) == chunks - 1;
    if (last) __threadfence();
  }
  if (__syncthreads_or(last) == 0) return false;
  totals = fold<Reducer, K::kSums>(sums.per_chunk + std::size_t{first} * K::kSums, chunks);
#pragma unroll
  for (int k = 0; k < K::kSums; ++k) {
    if (threadIdx.x == 0) per_item[k] = totals[k];
  }
  return true;
}

}  // namespace optimcore::detail::cuda
