// Gradients that come one for each example or micro-batch.
//
// The examples lie along axis 0, which has one length in all of `grads`. Sums lack that axis, and
// are float64 for float64 gradients and else float32. Counts are on the gradients' device. An
// example with a NaN or an infinity adds nothing, and counts as clipped. There is no reduce hook.
#pragma once

#include <cstdint>
#include <span>

#include "optimcore/context.h"
#include "optimcore/tensor.h"

namespace optimcore {

/// Writes each example's L2 norm, over all of `grads`, to the 1-d `out`: float32 or float64.
void per_example_norms(std::span<const Tensor> grads, const Tensor& out,
                       const Context& context = {});

/// Adds up the examples, each scaled down to a norm of at most `l2_norm_clip`.
void per_example_global_norm_clip(std::span<const Tensor> grads, std::span<const Tensor> sums,
                                  std::int64_t* count, const Scalar& l2_norm_clip,
                                  const Context& context = {});

struct LayerClipOptions {
  Scalar global_l2_norm_clip = 1;
  /// Whether the layers have equal shares of the squared limit, or shares by their sizes.
  bool uniform = true;
};

/// The same, with a limit and a count for each tensor.
void per_example_layer_norm_clip(std::span<const Tensor> grads, std::span<const Tensor> sums,
                                 std::span<std::int64_t* const> counts,
                                 const LayerClipOptions& options, const Context& context = {});

/// The mean of the examples, of which there must be at least one.
void batch_mean(std::span<const Tensor> grads, std::span<const Tensor> means,
                const Context& context = {});

/// Adds `weight * grads` to `sums`, of the same shapes. `weight` is finite and at least 0.
void accumulate_grads(std::span<const Tensor> grads, std::span<const Tensor> sums,
                      double weight = 1, const Context& context = {});

}  // namespace optimcore
