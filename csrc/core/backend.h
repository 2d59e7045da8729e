// The device and stream of one call, and the services that both backends offer there.
#pragma once

#include <memory>
#include <span>

#include "backend/cpu/float_mode.h"
#include "backend/cuda/runtime.h"
#include "optimcore/context.h"

namespace optimcore::detail {

constexpr std::size_t round_up(std::size_t size, std::size_t multiple) {
  return (size + multiple - 1) / multiple * multiple;
}

/// Makes the first touch of a large, new block of host memory cheap, where the system allows.
void ask_for_huge_pages(void* data, std::size_t bytes);
/// The same for dense tensors that lie in one such block. Neighbours are taken together.
void ask_for_huge_pages(std::span<const Tensor> tensors);

/// While it lives, the device is current and the floating-point mode is the standard one.
class Backend {
 public:
  Backend(Device device, const Context& context);
  ~Backend();
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;

  Device device() const { return device_; }
  bool is_cuda() const { return device_.is_cuda(); }
  int threads() const { return threads_; }
  void* stream() const { return context_.stream; }
  const Context& context() const { return context_; }

  /// Memory for work on this stream, from the context's allocator or else the default one.
  std::shared_ptr<void> allocate(std::size_t bytes) const;
  /// Memory of our own that may outlive the stream.
  std::shared_ptr<void> allocate_lasting(std::size_t bytes) const;
  /// Spreads the first touch over the threads that will use them.
  void fill_zero(void* data, std::size_t bytes) const;
  /// Within the device, or between it and the host.
  void copy(void* to, const void* from, std::size_t bytes) const;
  void synchronize() const;
  /// Whether the stream is being captured into a CUDA graph.
  bool is_capturing() const;

  /// Calls `work(stream)` on CUDA. It is generic so that a build without CUDA never compiles it.
  template <class Work>
  bool on_cuda(Work&& work) const {
    if constexpr (cuda::kBuilt) {
      if (is_cuda()) work(stream());
    }
    return is_cuda();
  }

 private:
  cpu::FloatMode mode_;
  Device device_;
  const Context& context_;
  int threads_ = 1;
  int previous_device_ = -1;
};

}  // namespace optimcore::detail
