// One call from XLA: its buffers as tensors, its attributes, and its stream and allocator.
#pragma once

#include <xla/ffi/api/c_api.h>

#include <span>
#include <string_view>
#include <vector>

#include "optimcore/context.h"

namespace optimcore::bindings {

/// Every call has the attributes `operation`, `numbers` and `integers`. optimcore/jax/_ffi.py sets
/// them, and each operation says what they and its buffers mean.
struct Frame {
  /// XLA may record a `replayable` call in a CUDA graph. Memory from its allocator would be gone by
  /// the replay, so such a call has one more result, which is its scratch.
  Frame(const XLA_FFI_CallFrame& call, bool on_cuda, bool replayable);

  std::string_view operation;
  std::span<const double> numbers;
  std::span<const std::int64_t> integers;
  std::vector<Tensor> in, out;
  Context context;

  Scalar scalar(std::size_t input) const {
    return {in.at(input).data, in[input].dtype, in[input].device};
  }
};

void run_operation(Frame& frame);

}  // namespace optimcore::bindings
