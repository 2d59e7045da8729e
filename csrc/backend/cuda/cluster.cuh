// Thread-block clusters: neighbouring blocks that run together and read each other's shared memory.
// A kernel may get here only if its `Capabilities` say so.
#pragma once

#include "core/macros.h"

namespace optimcore::detail::cuda {

/// Says that this thread is done with what came before, in a way that `await_cluster` sees.
OPTIMCORE_DEVICE_INLINE void arrive_in_cluster() {
#if __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12080
  // Only shared memory needs ordering, which is much quicker.
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#elif __CUDA_ARCH__ >= 900
  __cluster_barrier_arrive();
#endif
}

/// The same for a thread that has written nothing for the others.
OPTIMCORE_DEVICE_INLINE void leave_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#endif
}

OPTIMCORE_DEVICE_INLINE void await_cluster() {
#if __CUDA_ARCH__ >= 900
  __cluster_barrier_wait();
#endif
}

/// The same place in the shared memory of the cluster's block `rank`.
template <class T>
OPTIMCORE_DEVICE_INLINE const T& in_block([[maybe_unused]] int rank, const T& own) {
#if __CUDA_ARCH__ >= 900
  return *static_cast<const T*>(__cluster_map_shared_rank(&own, rank));
#else
  return own;
#endif
}

}  // namespace optimcore::detail::cuda
