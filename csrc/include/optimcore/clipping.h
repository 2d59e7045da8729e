// Clipping gradients. `out` has the shapes and dtypes of `grads`. To clip in place, pass the same
// views as both; gradients within the limit are then not rewritten. Otherwise a target must share
// no memory with any other tensor. Limits must not be negative or NaN.
//
// A norm that is not finite leaves its gradients as they are. Only `clip_by_global_norm` takes a
// reduce hook.
#pragma once

#include <optional>
#include <span>

#include "optimcore/norms.h"

namespace optimcore {

/// Brings every element between `-max_delta` and `max_delta`. A NaN stays one.
void clip(std::span<const Tensor> grads, std::span<const Tensor> out, const Scalar& max_delta,
          const Context& context = {});

struct GlobalClipOptions {
  Scalar max_norm = 1;
  double ord = 2;
  std::optional<Tensor> norm_out = {};  ///< Receives the norm before: 0-d, float32 or float64.
};

/// Scales all gradients by `min(1, max_norm / norm)`.
void clip_by_global_norm(std::span<const Tensor> grads, std::span<const Tensor> out,
                         const GlobalClipOptions& options, const Context& context = {});

/// Scales each gradient by `min(1, threshold / its root mean square)`.
void clip_by_block_rms(std::span<const Tensor> grads, std::span<const Tensor> out,
                       const Scalar& threshold, const Context& context = {});

struct AdaptiveClipOptions {
  Scalar clipping = 0.01;
  double eps = 1e-3;
  UnitAxes axes = {};
};

/// Scales each unit of a gradient down to the norm `clipping * max(|its weights|, eps)`.
void adaptive_grad_clip(std::span<const Tensor> grads, std::span<const Tensor> params,
                        std::span<const Tensor> out, const AdaptiveClipOptions& options,
                        const Context& context = {});

/// Multiplies all tensors by a finite number.
void scale(std::span<const Tensor> tensors, std::span<const Tensor> out, double factor,
           const Context& context = {});

}  // namespace optimcore
