#include "core/pinned.h"

#include <sys/mman.h>

#include <new>

#include "backend/cpu/process.h"
#include "backend/cuda/gpu.h"
#include "backend/cuda/host_memory.h"
#include "core/backend.h"

namespace optimcore::detail {
namespace {

class OutOfPinnedMemory : public std::bad_alloc {
 public:
  OutOfPinnedMemory(std::size_t bytes, const std::string& cause)
      : message_("offload: out of pinned host memory, asking for " +
                 std::to_string(round_up(bytes, 1 << 20) >> 20) + " MiB more: " + cause +
                 ". Free some, offload fewer groups, or use state_dtype=\"int8\"") {}
  const char* what() const noexcept override { return message_.what(); }

 private:
  std::runtime_error message_;
};

/// Pins pages of our own, as CUDA's allocator rounds sizes up and is slow to fault them in.
[[maybe_unused]] std::shared_ptr<void> pin_new_pages(std::size_t bytes, [[maybe_unused]] Device gpu,
                                                     const Backend& host) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) throw OutOfPinnedMemory(bytes, "the system will not map that much");
  const auto unmap = [bytes](void* pages) { munmap(pages, bytes); };
  std::unique_ptr<void, decltype(unmap)> pages(data, unmap);
#ifdef MADV_DONTFORK
  madvise(data, bytes, MADV_DONTFORK);  // Or each worker of a data loader would get a copy.
#endif
  ask_for_huge_pages(data, bytes);
  host.fill_zero(data, bytes);  // Pinning would fault on one thread.
  if constexpr (cuda::kBuilt) {
    if (cuda::pin(data, bytes)) {
      return {pages.release(), [=](void* held) {
                if (cuda::unpin(held, gpu.index())) unmap(held);
              }};
    }
  }
  throw OutOfPinnedMemory(bytes, "the system will not lock that much");
}

}  // namespace

std::shared_ptr<void> allocate_pinned(std::size_t bytes, Device gpu) {
  const Context context;
  const Backend on_gpu(gpu, context), host(Device::cpu(), context);
  bytes = std::max<std::size_t>(bytes, 1);
  // Linux grants more than it has, and kills the process when that is pinned. So this asks first.
  if (const std::size_t available = cpu::available_memory(); bytes >= available) {
    throw OutOfPinnedMemory(bytes, "the machine, or the container's memory limit, leaves " +
                                       std::to_string(available >> 20) + " MiB");
  }
  if constexpr (cuda::kBuilt) {
    if (cuda::current_gpu().uses_host_addresses) return pin_new_pages(bytes, gpu, host);
    if (std::shared_ptr<void> memory = cuda::allocate_on_host(bytes, gpu.index())) {
      host.fill_zero(memory.get(), bytes);
      return memory;
    }
  }
  throw OutOfPinnedMemory(bytes,
                          "the driver will not lock that much, and under WSL2 Windows sets "
                          "a limit well below the machine's memory");
}

bool is_pinned([[maybe_unused]] const Tensor& tensor) {
  if constexpr (cuda::kBuilt) return tensor.size() == 0 || cuda::is_pinned(tensor.data);
  return false;
}

Tensor mapped(const Checker& check, Name name, Tensor tensor, Device gpu) {
  if (!is_pinned(tensor)) check.fail(name, "is offloaded, so it must be in pinned host memory");
  tensor.device = gpu;
  return tensor;
}

}  // namespace optimcore::detail
