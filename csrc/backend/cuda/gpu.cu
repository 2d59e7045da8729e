#include <cstdlib>
#include <map>
#include <sstream>

#include "backend/cuda/gpu.h"
#include "backend/cuda/launch.cuh"

namespace optimcore::detail::cuda {
namespace {

Gpu query(int device) {
  const auto attribute = [&](cudaDeviceAttr which) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, which, device));
    return value;
  };
  const auto bytes = [&](cudaDeviceAttr which) {
    return static_cast<std::size_t>(attribute(which));
  };
  return {attribute(cudaDevAttrMultiProcessorCount),
          attribute(cudaDevAttrMaxThreadsPerMultiProcessor),
          bytes(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
          bytes(cudaDevAttrMaxSharedMemoryPerBlockOptin),
          bytes(cudaDevAttrL2CacheSize),
          attribute(cudaDevAttrComputeCapabilityMajor),
          attribute(cudaDevAttrMemoryPoolsSupported) != 0,
          attribute(cudaDevAttrCanUseHostPointerForRegisteredMem) != 0,
          false};
}

struct Limits {
  int major, threads_per_processor;
  std::size_t shared_bytes_per_processor, shared_bytes_per_block, l2_bytes;
};

/// Those of a T4 and of an RTX 3090.
constexpr Limits kSm75{7, 1024, 64 << 10, 64 << 10, 4 << 20};
constexpr Limits kSm86{8, 1536, 100 << 10, 99 << 10, 6 << 20};

void impose(Gpu& gpu, const Limits& limits) {
  const auto lower = [](auto& own, auto limit) { own = std::min(own, limit); };
  lower(gpu.major, limits.major);
  lower(gpu.threads_per_processor, limits.threads_per_processor);
  lower(gpu.shared_bytes_per_processor, limits.shared_bytes_per_processor);
  lower(gpu.shared_bytes_per_block, limits.shared_bytes_per_block);
  lower(gpu.l2_bytes, limits.l2_bytes);
  gpu.is_limited = true;
}

Gpu under_test_limits(Gpu gpu) {
  const char* variable = std::getenv("OPTIMCORE_TEST_LIMITS");
  std::istringstream names(variable != nullptr ? variable : "");
  for (std::string name; std::getline(names, name, ',');) {
    if (name == "sm_75" || name == "sm_86") {
      impose(gpu, name == "sm_75" ? kSm75 : kSm86);
    } else if (name == "wsl2") {
      gpu.uses_host_addresses = gpu.has_memory_pools = false;
    } else {
      throw ValueError("OPTIMCORE_TEST_LIMITS takes sm_75, sm_86 and wsl2, got '" + name + "'");
    }
  }
  return gpu;
}

}  // namespace

const Gpu& current_gpu() {
  thread_local std::map<int, Gpu> known;
  int device = 0;
  check(cudaGetDevice(&device));
  if (const auto found = known.find(device); found != known.end()) return found->second;
  return known[device] = under_test_limits(query(device));
}

void check_limits(const void* kernel, const Grid& grid) {
  const Gpu& gpu = current_gpu();
  if (!gpu.is_limited) return;
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel));
  const bool needs_hopper = grid.cluster > 1 || grid.dependent;
  if (needs_hopper || attributes.sharedSizeBytes + grid.shared_bytes > gpu.shared_bytes_per_block)
    throw DeviceError("CUDA: a launch exceeds OPTIMCORE_TEST_LIMITS");
}

int resident_blocks(const void* kernel, std::size_t shared_bytes) {
  const Gpu& gpu = current_gpu();
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel));
  int blocks = 0;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, kThreads, shared_bytes));
  const std::size_t each = std::max<std::size_t>(attributes.sharedSizeBytes + shared_bytes, 1);
  return std::min({blocks, gpu.threads_per_processor / kThreads,
                   static_cast<int>(gpu.shared_bytes_per_processor / each)});
}

}  // namespace optimcore::detail::cuda
