// Pinned host memory, which a GPU reaches at the host's own addresses, and the streams that copy to
// and from it. Failures throw DeviceError.
#pragma once

#include <cstddef>
#include <memory>
#include <span>

namespace optimcore::detail::cuda {

/// Pins whole pages, for GPUs that `uses_host_addresses` (gpu.h). False if the system will not lock
/// that much.
bool pin(void* data, std::size_t bytes);
/// Waits for the device first. False if the memory may still be in use, as in a forked child.
bool unpin(void* data, int device) noexcept;
/// For any GPU. It is not zeroed, and null if the system will not lock that much.
std::shared_ptr<void> allocate_on_host(std::size_t bytes, int device);
bool is_pinned(const void* data);

struct StagedCopy {
  void* host;
  void* staged;
  std::size_t bytes;
  bool is_written;  ///< It is then copied back.
};

/// Runs uploads, kernels and downloads at once, through a ring of staging buffers. Each direction
/// has a stream of its own, and so a copy engine. Kernels stay on the caller's stream.
class CopyPipeline {
 public:
  /// One each to upload, compute and download, and one to even out pieces of different sizes.
  static constexpr int kBuffers = 4;

  virtual ~CopyPipeline() = default;

  /// Copies begin once the work that is now on `stream` is done.
  virtual void start(void* stream) = 0;
  /// Piece `k` uses buffer `k % kBuffers`. Later work on `stream` finds it there.
  virtual void upload(std::size_t k, std::span<const StagedCopy> copies, void* stream) = 0;
  virtual void download(std::size_t k, std::span<const StagedCopy> copies, void* stream) = 0;
  /// Later work on `stream` finds all pieces back on the host.
  virtual void finish(void* stream) = 0;
};

/// For the current device.
std::unique_ptr<CopyPipeline> make_copy_pipeline();

}  // namespace optimcore::detail::cuda
