// The order of a tensor's axes in memory.
#pragma once

#include <array>
#include <cstdint>
#include <cstdlib>
#include <span>
#include <vector>

#include "optimcore/tensor.h"

namespace optimcore::detail {

/// How many parts of `size` it takes to cover `count`.
constexpr std::int64_t ceil_div(std::int64_t count, std::int64_t size) {
  return (count + size - 1) / size;
}

inline std::size_t bytes_of(const Tensor& tensor) { return tensor.size() * size_of(tensor.dtype); }

/// Whether it is C-contiguous, which nearly all tensors are and which is quick to see.
inline bool is_row_major(const Tensor& tensor) {
  const std::int64_t* shape = tensor.shape.begin();
  const std::int64_t* strides = tensor.strides.begin();
  std::int64_t expected = size_of(tensor.dtype);
  for (std::size_t axis = tensor.shape.size(); axis-- > 0; expected *= shape[axis]) {
    if (strides[axis] != expected && shape[axis] != 1) return false;
  }
  return true;
}

/// The axes longer than 1, innermost first. The strides of the others mean nothing.
class AxisOrder {
 public:
  explicit AxisOrder(const Tensor& tensor) {
    if (tensor.size() == 0) return;
    const std::int64_t* strides = tensor.strides.begin();
    for (int axis = static_cast<int>(tensor.shape.size()) - 1; axis >= 0; --axis) {
      if (tensor.shape[axis] == 1) continue;
      int place = size_++;
      for (; place > 0 && std::abs(strides[axes_[place - 1]]) > std::abs(strides[axis]); --place) {
        axes_[place] = axes_[place - 1];
      }
      axes_[place] = axis;
    }
  }

  int size() const { return size_; }
  int operator[](int k) const { return axes_[k]; }

  /// Moves the axes that are `chosen` to the inside, and keeps the order otherwise.
  template <class Chosen>
  void move_inwards(Chosen chosen) {
    int* next = axes_.data();
    for (int* axis = next; axis != axes_.data() + size_; ++axis) {
      if (chosen(*axis)) std::rotate(next++, axis, axis + 1);
    }
  }

  /// Whether `tensor`'s elements follow each other without a gap when walked in this order.
  bool is_contiguous(const Tensor& tensor) const {
    std::int64_t expected = size_of(tensor.dtype);
    for (int k = 0; k < size_; ++k) {
      if (tensor.strides[axes_[k]] != expected) return false;
      expected *= tensor.shape[axes_[k]];
    }
    return true;
  }

  /// Appends how to walk `tensor` in this order, as `Pass::stride_table` has it.
  void append_strides(const Tensor& tensor, std::vector<std::int64_t>& stride_table) const;

 private:
  int size_ = 0;
  std::array<int, 64> axes_;  // More would make more than 2^63 elements.
};

/// A view without its first axis, if it has one.
Tensor one_example(const Tensor& batch);

/// A view whose axis `k` is the tensor's `axes[k]`.
Tensor permuted(const Tensor& tensor, std::span<const std::int64_t> axes);

/// A dense tensor's memory, as a vector.
inline Tensor flat(const Tensor& tensor) {
  return view(tensor.data, tensor.dtype, {tensor.size()}, tensor.device);
}

/// A C-contiguous view without memory yet.
inline Tensor layout_of(DType dtype, const Dims& shape, Device device = {}) {
  return view(static_cast<void*>(nullptr), dtype, shape, device);
}

/// A view without memory yet: `like`'s shape, contiguous in `like`'s axis order.
Tensor dense_like(const Tensor& like, DType dtype);

}  // namespace optimcore::detail
