// Launching kernels and checking the runtime's answers.
#pragma once

#include <cuda_runtime.h>

#include <array>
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
};

template <class... Args>
void launch(void (*kernel)(Args...), Grid grid, const std::type_identity_t<Args>&... args) {
  std::array<const void*, sizeof...(Args)> pointers = {&args...};
  check(cudaLaunchKernel(reinterpret_cast<const void*>(kernel), grid.blocks, kThreads,
                         const_cast<void**>(pointers.data()), grid.shared_bytes,
                         static_cast<cudaStream_t>(grid.stream)));
}

}  // namespace optimcore::detail::cuda
