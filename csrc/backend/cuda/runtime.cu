#include <algorithm>
#include <cstring>
#include <new>

#include "backend/cuda/driver_api.cuh"
#include "backend/cuda/launch.cuh"
#include "backend/cuda/runtime.h"

namespace optimcore::detail::cuda {
namespace {

cudaStream_t as_stream(void* stream) { return static_cast<cudaStream_t>(stream); }

void check_allocation(cudaError_t result) {
  if (result != cudaErrorMemoryAllocation) return check(result);
  cudaGetLastError();
  throw std::bad_alloc();
}

// Tables travel as kernel arguments. A staging buffer would be overwritten when the host runs
// ahead of the GPU, and a captured graph would replay whatever it held last.
template <int kWords>
struct KernelArguments {
  uint4 words[kWords];
};

template <int kWords>
__global__ void unpack(uint4* to, int count,
                       const __grid_constant__ KernelArguments<kWords> arguments) {
  // Arguments sit in constant memory, which serves a warp one address at a time. So each warp
  // takes only a few words, and many warps share the copy.
  const int warp = (blockIdx.x * kThreads + threadIdx.x) / 32;
  const int word = warp * 4 + threadIdx.x % 32;
  if (threadIdx.x % 32 < 4 && word < count) to[word] = arguments.words[word];
}

/// A launch costs more the larger its arguments, so the smallest size that fits is used.
template <int kWords, int... kLarger>
int send(uint4* to, const uint4* from, std::size_t left, void* stream) {
  if constexpr (sizeof...(kLarger) > 0) {
    if (left > kWords) return send<kLarger...>(to, from, left, stream);
  }
  const int count = static_cast<int>(std::min<std::size_t>(left, kWords));
  KernelArguments<kWords> arguments;
  std::memcpy(arguments.words, from, count * sizeof(uint4));
  constexpr int kWordsPerBlock = kThreads / 32 * 4;
  const unsigned blocks = (count + kWordsPerBlock - 1) / kWordsPerBlock;
  launch(unpack<kWords>, {blocks, stream}, to, count, arguments);
  return count;
}

}  // namespace

CudaStatus status() {
  CudaStatus result;
  int count = 0;
  int driver = 0;
  const cudaError_t found = cudaGetDeviceCount(&count);
  if (found != cudaSuccess) {
    cudaGetLastError();
    cudaDriverGetVersion(&driver);
    result.problem = driver == 0 ? "no NVIDIA driver was found" : cudaGetErrorString(found);
    return result;
  }
  for (int device = 0; device < count; ++device) {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, device));
    result.devices.push_back(std::string(properties.name) + ", compute capability " +
                             std::to_string(properties.major) + "." +
                             std::to_string(properties.minor));
  }
  return result;
}

int exchange_device(int device) {
  int previous = 0;
  check(cudaGetDevice(&previous));
  if (previous != device) check(cudaSetDevice(device));
  return previous;
}

void restore_device(int device) noexcept {
  static const auto kState =
      driver_function<decltype(cuDevicePrimaryCtxGetState)>("cuDevicePrimaryCtxGetState");
  static const auto kSetContext = driver_function<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
  // A new thread reports device 0, and selecting a device that nobody uses makes a context on it.
  unsigned flags = 0;
  int in_use = 0;
  if (kState(device, &flags, &in_use) == CUDA_SUCCESS && in_use == 0) return void(kSetContext({}));
  cudaSetDevice(device);
}

std::optional<std::uint64_t> identity_unless_capturing(void* stream) {
  cudaStreamCaptureStatus capture{};
  check(cudaStreamIsCapturing(as_stream(stream), &capture));
  if (capture != cudaStreamCaptureStatusNone) return std::nullopt;
  unsigned long long identity = 0;
  check(cudaStreamGetId(as_stream(stream), &identity));
  return identity;
}

std::shared_ptr<void> allocate_in_order(std::size_t bytes, void* stream) {
  if (!current_gpu().has_memory_pools) return allocate(bytes);  // Freeing that waits for the GPU.
  void* data = nullptr;
  check_allocation(cudaMallocAsync(&data, bytes, as_stream(stream)));
  return {data, [stream](void* held) { cudaFreeAsync(held, as_stream(stream)); }};
}

std::shared_ptr<void> allocate(std::size_t bytes) {
  void* data = nullptr;
  check_allocation(cudaMalloc(&data, bytes));
  return {data, [](void* held) { cudaFree(held); }};
}

void upload(void* to, const void* from, std::size_t bytes, void* stream) {
  const std::size_t words = bytes / sizeof(uint4);
  for (std::size_t sent = 0; sent < words;) {
    sent += send<32, 128, 252, 512, 1024, 1536, 2044>(static_cast<uint4*>(to) + sent,
                                                      static_cast<const uint4*>(from) + sent,
                                                      words - sent, stream);
  }
}

void copy(void* to, const void* from, std::size_t bytes, void* stream) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, as_stream(stream)));
}

void fill_zero(void* data, std::size_t bytes, void* stream) {
  check(cudaMemsetAsync(data, 0, bytes, as_stream(stream)));
}

void synchronize(void* stream) { check(cudaStreamSynchronize(as_stream(stream))); }

void synchronize_device() { check(cudaDeviceSynchronize()); }

}  // namespace optimcore::detail::cuda
