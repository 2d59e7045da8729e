// Adding a multiple of the identity to matrices, where the product before could not.
#pragma once

#include "backend/kernel.h"
#include "backend/scalars.h"

namespace optimcore::detail {

/// Has an entry for each diagonal element of a stack of square matrices.
struct AddToDiagonal : Decision {
  char* data;
  std::int64_t matrix_stride, diagonal_stride;
  std::uint32_t side, elements;
  DType dtype;
  double value;

  static AddToDiagonal of(const Tensor& stack, double value) {
    const auto side = static_cast<std::uint32_t>(stack.shape[1]);
    return {{},
            static_cast<char*>(stack.data),
            stack.strides[0],
            stack.strides[1] + stack.strides[2],
            side,
            static_cast<std::uint32_t>(stack.shape[0] * side),
            stack.dtype,
            value};
  }

  OPTIMCORE_DEVICE_INLINE void operator()(double /*total*/, std::uint32_t entry) const {
    char* element = data + entry / side * matrix_stride + entry % side * diagonal_stride;
    write_at(element, dtype, read_at(element, dtype) + value);
  }
};

}  // namespace optimcore::detail
