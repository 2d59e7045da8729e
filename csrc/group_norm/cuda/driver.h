// Group norm on CUDA.
#pragma once

#include "group_norm/kernels.h"
#include "group_norm/tiling.h"

namespace optimcore::detail::cuda {

/// Of the current device.
TilingLimits tiling_limits();

/// `Direction` is GroupNormForward or GroupNormBackward.
template <class Direction>
void group_norm(Direction pass, void* stream);

}  // namespace optimcore::detail::cuda
