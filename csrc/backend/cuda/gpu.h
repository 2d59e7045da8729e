// What a GPU offers. Code asks here and nowhere else, so that one GPU can be tested under the
// limits of another: OPTIMCORE_TEST_LIMITS names some of sm_75, sm_86 and wsl2, with commas
// between.
#pragma once

#include <cstddef>

namespace optimcore::detail::cuda {

struct Gpu {
  int processors;
  int threads_per_processor;
  std::size_t shared_bytes_per_processor, shared_bytes_per_block;
  std::size_t l2_bytes;
  int major;  ///< Of its compute capability.
  bool has_memory_pools;
  /// Whether kernels reach registered host memory at the host's addresses. Under WSL2 they do not.
  bool uses_host_addresses;
  /// Set if the limits are lower than the hardware's, which then does not enforce them.
  bool is_limited;
};

/// The current device.
const Gpu& current_gpu();

}  // namespace optimcore::detail::cuda
