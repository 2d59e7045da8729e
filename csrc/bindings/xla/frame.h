// One call from XLA: its buffers as tensors, its attributes, and its stream and allocator.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "optimcore/context.h"

namespace optimcore::bindings {

/// Every call has the attributes `operation`, `numbers` and `integers`. optimcore/jax/_ffi.py sets
/// them, and each operation says what they and its buffers mean.
struct Frame {
  std::string_view operation;
  std::span<const double> numbers;
  std::span<const std::int64_t> integers;
  std::vector<Tensor> in = {}, out = {};
  Context context = {};

  Scalar scalar(std::size_t input) const;
};

/// JAX has no 64-bit integers by default, so counts travel as pairs of 32-bit words.
inline Tensor counts_from_pairs(void* data, const Dims& shape, Device device) {
  return view(data, DType::int64, {shape[0]}, device);
}

void run_operation(Frame& frame);
/// The operation is the name of a rule.
void run_step(Frame& frame);

}  // namespace optimcore::bindings
