#include "core/backend.h"

#include <sys/mman.h>

#include <cstring>
#include <new>

#include "backend/cpu/isa.h"
#include "backend/cpu/threads.h"
#include "core/layout.h"
#include "optimcore/errors.h"

namespace optimcore {
namespace {
constexpr const char* kNotBuilt =
    "this build has no CUDA backend: OPTIMCORE_CUDA was off, or no usable nvcc was found";
}

CudaStatus cuda_status() {
  if constexpr (detail::cuda::kBuilt) return detail::cuda::status();
  return {{}, kNotBuilt};
}

bool cuda_available() { return !cuda_status().devices.empty(); }

namespace detail {

constexpr std::size_t kHugePage = std::size_t{2} << 20;

void ask_for_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] std::size_t bytes) {
#ifdef MADV_HUGEPAGE
  if (bytes < 2 * kHugePage) return;
  const std::size_t lead = -reinterpret_cast<std::uintptr_t>(data) % kHugePage;
  madvise(static_cast<char*>(data) + lead, (bytes - lead) / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

void ask_for_huge_pages(std::span<const Tensor> tensors) {
  constexpr std::ptrdiff_t kLargestGap = 8 << 20;
  std::vector<std::pair<char*, char*>> ranges;
  for (const Tensor& tensor : tensors) {
    char* begin = static_cast<char*>(tensor.data);
    ranges.emplace_back(begin, begin + bytes_of(tensor));
  }
  std::ranges::sort(ranges);
  for (std::size_t first = 0, last = 0; last < ranges.size(); ++last) {
    if (last + 1 < ranges.size() && ranges[last + 1].first - ranges[last].second <= kLargestGap)
      continue;
    ask_for_huge_pages(ranges[first].first, ranges[last].second - ranges[first].first);
    first = last + 1;
  }
}

Backend::Backend(Device device, const Context& context) : device_(device), context_(context) {
  if (!is_cuda()) {
    cpu::current_isa();  // Throws here, if at all, and not half way through a step.
    threads_ = cpu::thread_count(context.threads);
  } else if constexpr (cuda::kBuilt) {
    previous_device_ = cuda::exchange_device(device.index());
  } else {
    throw DeviceError(kNotBuilt);
  }
}

Backend::~Backend() {
  if constexpr (cuda::kBuilt) {
    if (previous_device_ != device_.index()) cuda::restore_device(previous_device_);
  }
}

std::shared_ptr<void> Backend::allocate(std::size_t bytes) const {
  if (context_.allocate) {
    std::shared_ptr<void> memory = context_.allocate(bytes, device_);
    if (memory == nullptr) throw std::bad_alloc();
    return memory;
  }
  if constexpr (cuda::kBuilt) {
    if (is_cuda()) return cuda::allocate_in_order(bytes, stream());
  }
  return allocate_lasting(bytes);
}

std::shared_ptr<void> Backend::allocate_lasting(std::size_t bytes) const {
  if constexpr (cuda::kBuilt) {
    if (is_cuda()) return cuda::allocate(bytes);
  }
  constexpr std::align_val_t kCacheLine{64};
  void* data = ::operator new(bytes, kCacheLine);
  ask_for_huge_pages(data, bytes);
  return {data, [=](void* held) { ::operator delete(held, kCacheLine); }};
}

void Backend::fill_zero(void* data, std::size_t bytes) const {
  if constexpr (cuda::kBuilt) {
    if (is_cuda()) return cuda::fill_zero(data, bytes, stream());
  }
  char* start = static_cast<char*>(data);
  const auto pages = static_cast<std::uint32_t>(round_up(bytes, kHugePage) / kHugePage);
  const cpu::Split split{threads_, static_cast<std::int64_t>(bytes)};
  cpu::parallel_for(pages, split, [&](std::size_t begin, std::size_t end) {
    std::memset(start + begin * kHugePage, 0, std::min(bytes, end * kHugePage) - begin * kHugePage);
  });
}

void Backend::copy(void* to, const void* from, std::size_t bytes) const {
  if (bytes == 0) return;
  if constexpr (cuda::kBuilt) {
    if (is_cuda()) return cuda::copy(to, from, bytes, stream());
  }
  std::memcpy(to, from, bytes);
}

void Backend::synchronize() const {
  if constexpr (cuda::kBuilt) {
    if (is_cuda()) cuda::synchronize(stream());
  }
}

bool Backend::is_capturing() const {
  if constexpr (cuda::kBuilt) return is_cuda() && !cuda::identity_unless_capturing(stream());
  return false;
}

}  // namespace detail
}  // namespace optimcore
