// Group normalisation (Wu and He), with an optional activation in the same pass.
//
// `x` has the samples along axis 0, the channels along `channel_axis`, and any number of spatial
// axes. Dense channels-first and channels-last memory are both fast, if `x`, `y`, `dy` and `dx`
// agree in it; all have one shape and dtype. Results do not depend on the number of threads.
#pragma once

#include <cstdint>
#include <optional>

#include "optimcore/context.h"
#include "optimcore/tensor.h"

namespace optimcore {

enum class Activation : std::uint8_t { none, silu };

struct GroupNormOptions {
  std::int64_t num_groups = 1;
  /// One value for each channel, in `x`'s dtype or in float32.
  std::optional<Tensor> weight = {};
  std::optional<Tensor> bias = {};
  double eps = 1e-5;
  Activation activation = Activation::none;
  int channel_axis = 1;  ///< Negative counts from the end.
};

/// Of shape (samples, groups): float64 for a float64 `x`, and else float32.
struct GroupStatistics {
  Tensor mean;
  Tensor rstd;  ///< One over the root of the biased variance plus `eps`.
};

/// `y` may be the same view as `x`.
void group_norm(const Tensor& x, const Tensor& y, const GroupNormOptions& options,
                const std::optional<GroupStatistics>& statistics_out = {},
                const Context& context = {});

/// Whichever are present are written. Each has the shape and dtype of what it belongs to.
struct GroupNormGradients {
  std::optional<Tensor> dx = {};
  std::optional<Tensor> dweight = {};
  std::optional<Tensor> dbias = {};
};

/// `options` and `statistics` are those of the forward call. Its output is not needed.
void group_norm_backward(const Tensor& dy, const Tensor& x, const GroupStatistics& statistics,
                         const GroupNormGradients& out, const GroupNormOptions& options,
                         const Context& context = {});

}  // namespace optimcore
