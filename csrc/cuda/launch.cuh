// Launching kernels and checking the runtime's answers.
#pragma once

#include <cuda_runtime.h>

#include <array>
#include <map>
#include <string>
#include <type_traits>

#include "cuda/tuning.h"
#include "optimcore/errors.h"

namespace optimcore::detail::cuda {

inline void check(cudaError_t result) {
  if (result == cudaSuccess) return;
  cudaGetLastError();
  throw DeviceError(std::string("CUDA: ") + cudaGetErrorString(result));
}

struct Grid {
  unsigned blocks;
  void* stream;
  std::size_t shared_bytes = 0;
  /// Lets the kernel start before the one ahead of it has finished, which hides the gap between
  /// two short ones. It must call `await_earlier_launch`, and pass `can_start_early`.
  bool early = false;
};

__device__ inline void await_earlier_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline void allow_next_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// Whether the code that the current device runs was compiled with those two instructions.
template <class Kernel>
bool can_start_early(Kernel kernel) {
  thread_local std::map<int, bool> known;
  int device = 0;
  check(cudaGetDevice(&device));
  if (const auto found = known.find(device); found != known.end()) return found->second;
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel));
  // Graphs can hold such launches since CUDA 12.3.
  return known[device] = CUDART_VERSION >= 12030 && attributes.ptxVersion >= 90;
}

template <class... Args>
void launch(void (*kernel)(Args...), Grid grid, const std::type_identity_t<Args>&... args) {
  std::array<const void*, sizeof...(Args)> pointers = {&args...};
  cudaLaunchAttribute early{};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{grid.blocks,
                                  kThreads,
                                  grid.shared_bytes,
                                  static_cast<cudaStream_t>(grid.stream),
                                  &early,
                                  grid.early ? 1U : 0U};
  check(cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kernel),
                            const_cast<void**>(pointers.data())));
}

}  // namespace optimcore::detail::cuda
