#include "backend/cuda/host_memory.h"
#include "backend/cuda/launch.cuh"
#include "backend/cuda/runtime.h"

namespace optimcore::detail::cuda {
namespace {

struct Stream {
  Stream() { check(cudaStreamCreateWithFlags(&handle, cudaStreamNonBlocking)); }
  ~Stream() { cudaStreamDestroy(handle); }
  cudaStream_t handle = nullptr;
};

struct Event {
  Event() { check(cudaEventCreateWithFlags(&handle, cudaEventDisableTiming)); }
  ~Event() { cudaEventDestroy(handle); }

  void record(void* stream) const {
    check(cudaEventRecord(handle, static_cast<cudaStream_t>(stream)));
  }
  void hold_back(void* stream) const {
    check(cudaStreamWaitEvent(static_cast<cudaStream_t>(stream), handle));
  }
  cudaEvent_t handle = nullptr;
};

class Pipeline final : public CopyPipeline {
 public:
  void start(void* stream) override { order(stream, uploads_.handle); }

  void upload(std::size_t k, std::span<const StagedCopy> copies, void* stream) override {
    if (k >= kBuffers) emptied_[k % kBuffers].hold_back(uploads_.handle);
    for (const StagedCopy& part : copies) copy(part.staged, part.host, part.bytes, uploads_.handle);
    order(uploads_.handle, stream);
  }

  void download(std::size_t k, std::span<const StagedCopy> copies, void* stream) override {
    order(stream, downloads_.handle);
    for (const StagedCopy& part : copies) {
      if (part.is_written) copy(part.host, part.staged, part.bytes, downloads_.handle);
    }
    emptied_[k % kBuffers].record(downloads_.handle);
  }

  void finish(void* stream) override { order(downloads_.handle, stream); }

 private:
  void order(void* earlier, void* later) const {
    now_.record(earlier);
    now_.hold_back(later);
  }

  Stream uploads_, downloads_;
  Event now_;
  std::array<Event, kBuffers> emptied_;
};

/// False if the system will not lock that much. Other failures throw.
bool has_room(cudaError_t result) {
  if (result != cudaErrorMemoryAllocation && result != cudaErrorOperatingSystem) {
    check(result);
    return true;
  }
  cudaGetLastError();
  return false;
}

/// Waits for the device, and then hands `data` to `free`.
bool release(cudaError_t (*free)(void*), void* data, int device) noexcept {
  int previous = device;
  const bool done = cudaGetDevice(&previous) == cudaSuccess &&
                    cudaSetDevice(device) == cudaSuccess &&
                    cudaDeviceSynchronize() == cudaSuccess && free(data) == cudaSuccess;
  if (previous != device) restore_device(previous);
  cudaGetLastError();
  return done;
}

}  // namespace

bool pin(void* data, std::size_t bytes) {
  return has_room(cudaHostRegister(data, bytes, cudaHostRegisterPortable | cudaHostRegisterMapped));
}

bool unpin(void* data, int device) noexcept { return release(cudaHostUnregister, data, device); }

std::shared_ptr<void> allocate_on_host(std::size_t bytes, int device) {
  void* data = nullptr;
  if (!has_room(cudaHostAlloc(&data, bytes, cudaHostAllocPortable | cudaHostAllocMapped)))
    return {};
  return {data, [device](void* held) { release(cudaFreeHost, held, device); }};
}

bool is_pinned(const void* data) {
  cudaPointerAttributes attributes{};
  check(cudaPointerGetAttributes(&attributes, data));
  return attributes.type == cudaMemoryTypeHost && attributes.devicePointer == data;
}

std::unique_ptr<CopyPipeline> make_copy_pipeline() { return std::make_unique<Pipeline>(); }

}  // namespace optimcore::detail::cuda
