// Muon's Newton-Schulz iteration by itself, for rules of your own.
#pragma once

#include <optional>
#include <span>

#include "optimcore/context.h"
#include "optimcore/optimizers.h"
#include "optimcore/tensor.h"

namespace optimcore {

/// Each means what it does in `MuonOptions`.
struct OrthogonalizeOptions {
  std::int64_t ns_steps = 5;
  NSCoefficients ns_coefficients = {};
  double eps = 1e-7;
  std::optional<std::int64_t> batch_axes = {};
};

/// Normalises and orthogonalises every matrix, and applies no scale. Each of `out` has its input's
/// shape and dtype, and may be that very view. A tensor that holds no matrix is refused. On the CPU
/// it needs `Context::multiply`.
void orthogonalize(std::span<const Tensor> matrices, std::span<const Tensor> out,
                   const OrthogonalizeOptions& options = {}, const Context& context = {});

}  // namespace optimcore
