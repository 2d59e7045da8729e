// Group norm on CUDA.
#pragma once

#include "group_norm/kernels.h"

namespace optimcore::detail::cuda {

/// Whether its blocks can form clusters on the current device.
bool has_clusters();

/// `Direction` is GroupNormForward or GroupNormBackward.
template <class Direction>
void group_norm(Direction pass, void* stream);

}  // namespace optimcore::detail::cuda
