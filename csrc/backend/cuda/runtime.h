// The CUDA runtime, for code that includes no CUDA header. Failures throw DeviceError.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include "optimcore/runtime.h"

namespace optimcore::detail::cuda {

/// False in a build without CUDA, where nothing else here is defined.
inline constexpr bool kBuilt = OPTIMCORE_WITH_CUDA;

CudaStatus status();

/// Makes a device current, and returns the one that was.
int exchange_device(int device);
/// Makes a device current that was current before, which cannot fail in a way that matters. If the
/// process has no context there, the thread is left with none.
void restore_device(int device) noexcept;

/// A number that no other stream has or will have, unlike its handle.
std::optional<std::uint64_t> identity_unless_capturing(void* stream);

/// Memory that is freed in `stream`'s order, so it may be dropped while work on it is pending.
std::shared_ptr<void> allocate_in_order(std::size_t bytes, void* stream);
/// Memory that may outlive any stream.
std::shared_ptr<void> allocate(std::size_t bytes);

/// Enqueues a copy of host memory, which may be reused at once. It does not synchronise, and a
/// captured graph keeps the bytes. Both pointers are aligned to 16 bytes, as is the size.
void upload(void* to, const void* from, std::size_t bytes, void* stream);

/// Enqueues a copy in any direction.
void copy(void* to, const void* from, std::size_t bytes, void* stream);
void fill_zero(void* data, std::size_t bytes, void* stream);
void synchronize(void* stream);
void synchronize_device();

}  // namespace optimcore::detail::cuda
