// Launching kernels and checking the runtime's answers.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <array>
#include <map>
#include <string>
#include <type_traits>

#include "backend/cuda/gpu.h"
#include "backend/cuda/tuning.h"
#include "optimcore/errors.h"

namespace optimcore::detail::cuda {

inline void check(cudaError_t result) {
  if (result == cudaSuccess) return;
  cudaGetLastError();
  if (result == cudaErrorNoKernelImageForDevice) {
    throw DeviceError(
        "CUDA: this build has no code for this GPU. Build again with CUDAARCHS set to its compute "
        "capability, such as 70, and an nvcc that supports it");
  }
  if (result == cudaErrorUnsupportedPtxVersion) {
    throw DeviceError(
        "CUDA: this build has only PTX for this GPU, and the driver is too old to compile it. "
        "Update the driver, or build again with CUDAARCHS set to the GPU's compute capability");
  }
  throw DeviceError(std::string("CUDA: ") + cudaGetErrorString(result));
}

struct Grid {
  unsigned blocks;
  void* stream;
  std::size_t shared_bytes = 0;
  /// Programmatic dependent launch: the kernel may start before the previous one has finished,
  /// which hides the gap between two short ones. It must call `await_previous_grid`.
  bool dependent = false;
  unsigned cluster = 1;  ///< This many neighbouring blocks form a cluster.
  unsigned threads = kThreads;
};

/// Throws if a test has imposed limits (gpu.h), and this launch exceeds them.
void check_limits(const void* kernel, const Grid& grid);

/// How many blocks of `kThreads` one multiprocessor runs at once.
int resident_blocks(const void* kernel, std::size_t shared_bytes);

/// Waits for the launch before this one, and lets the one after it start.
__device__ inline void await_previous_grid() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// What both the current device and the code that it runs can do.
struct Capabilities {
  bool dependent_launch;
  bool clusters;
};

template <class Kernel>
Capabilities capabilities_of(Kernel kernel) {
  thread_local std::map<int, Capabilities> known;
  int device = 0;
  check(cudaGetDevice(&device));
  if (const auto found = known.find(device); found != known.end()) return found->second;
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel));
  int driver = 0;
  check(cudaDriverGetVersion(&driver));
  // Graphs can hold dependent launches since CUDA 12.3. Clusters have been measured only on Hopper.
  const int major = current_gpu().major;
  return known[device] = {
             std::min(driver, CUDART_VERSION) >= 12030 && major >= 9 && attributes.ptxVersion >= 90,
             major == 9 && attributes.ptxVersion == 90};
}

template <class... Args>
void launch(void (*kernel)(Args...), Grid grid, const std::type_identity_t<Args>&... args) {
  check_limits(reinterpret_cast<const void*>(kernel), grid);
  std::array<const void*, sizeof...(Args)> pointers = {&args...};
  std::array<cudaLaunchAttribute, 2> attributes{};
  unsigned count = 0;
  if (grid.dependent) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {grid.cluster, 1, 1};
  }
  const cudaLaunchConfig_t config{grid.blocks,       grid.threads,
                                  grid.shared_bytes, static_cast<cudaStream_t>(grid.stream),
                                  attributes.data(), count};
  check(cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kernel),
                            const_cast<void**>(pointers.data())));
}

}  // namespace optimcore::detail::cuda
