// Norms of lists of tensors.
#pragma once

#include <span>

#include "optimcore/context.h"
#include "optimcore/tensor.h"

namespace optimcore {

/// Writes the L2 norm of all `tensors` together to `out`: 0-d, float32 or float64, on their device.
void global_norm(std::span<const Tensor> tensors, const Tensor& out, const Context& context = {});

}  // namespace optimcore
