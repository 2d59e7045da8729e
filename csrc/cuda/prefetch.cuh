// Starting memory on its way to the L2 cache, so that later loads wait less.
#pragma once

#include "cuda/tuning.h"
#include "kernels/work.h"

namespace optimcore::detail::cuda {

/// One whole warp calls it, for a dense operand whose elements have `size` bytes.
template <int N>
OPTIMCORE_KERNEL void prefetch_by_warp(const Item<N>& item, int operand, std::int64_t first,
                                       int count, int size) {
  const auto start = reinterpret_cast<std::uintptr_t>(item.data[operand]) + first * size;
  const int lead = -start % 16;
  const int bytes = (count * size - lead) / 16 * 16;
#if __CUDA_ARCH__ >= 900
  if (threadIdx.x % 32 == 0 && bytes > 0)
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" : : "l"(start + lead), "r"(bytes));
#else
  for (int at = threadIdx.x % 32 * 64; at < bytes; at += 32 * 64) {
    asm volatile("prefetch.global.L2 [%0];" : : "l"(start + lead + at));
  }
#endif
}

/// The whole block calls it. It does nothing for an operand that is absent or strided.
template <int N>
OPTIMCORE_KERNEL void prefetch(const Item<N>& item, int operand, std::int64_t first, int count) {
  if (item.data[operand] != nullptr && item.dense && threadIdx.x / 32 == operand)
    prefetch_by_warp(item, operand, first, count, size_of(item.dtype[operand]));
}

}  // namespace optimcore::detail::cuda
