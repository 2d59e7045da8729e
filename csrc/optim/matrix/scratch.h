// Handing out the scratch memory of one batch.
#pragma once

#include "core/backend.h"
#include "core/layout.h"
#include "products/products.h"

namespace optimcore::detail {

/// Without memory, it only counts bytes.
class Scratch {
 public:
  /// cuBLASLt assumes this much when it chooses a kernel.
  static constexpr std::size_t kAlignment = 256;

  explicit Scratch(Device device, char* memory = nullptr) : device_(device), memory_(memory) {}

  Device device() const { return device_; }
  std::size_t bytes() const { return bytes_; }

  Tensor row_major(DType dtype, const Dims& shape) {
    Tensor tensor = layout_of(dtype, shape, device_);
    tensor.data = take(bytes_of(tensor));
    return tensor;
  }

  /// A stack for products.
  Tensor stack(DType dtype, std::int64_t count, std::int64_t rows, std::int64_t columns) {
    Tensor tensor = layout_of(dtype, {count, rows, columns}, device_);
    if (device_.is_cuda()) tensor.strides[1] = round_up(columns, kRowAlignment) * size_of(dtype);
    tensor.strides[0] = round_up(rows * tensor.strides[1], kAlignment);
    tensor.data = take(count * tensor.strides[0]);
    return tensor;
  }

  void* take(std::size_t bytes) {
    void* taken = memory_ != nullptr ? memory_ + bytes_ : nullptr;
    bytes_ += round_up(bytes, kAlignment);
    return taken;
  }

 private:
  Device device_;
  char* memory_;
  std::size_t bytes_ = 0;
};

/// The first address from `memory` on at which scratch can start.
inline char* aligned(char* memory) {
  return memory + -reinterpret_cast<std::uintptr_t>(memory) % Scratch::kAlignment;
}

/// Has a pointer into scratch follow that to another address.
template <class T>
void shift(T*& pointer, std::ptrdiff_t bytes) {
  if (pointer == nullptr) return;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the two addresses are in different allocations.
  pointer = reinterpret_cast<T*>(reinterpret_cast<std::uintptr_t>(pointer) + bytes);
}

/// Matrices `[first, first + count)` of a stack.
inline Tensor slice(Tensor stack, std::int64_t first, std::int64_t count = 1) {
  shift(stack.data, first * stack.strides[0]);
  stack.shape[0] = count;
  return stack;
}

}  // namespace optimcore::detail
