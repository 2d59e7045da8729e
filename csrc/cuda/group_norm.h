// Group norm on CUDA.
#pragma once

#include "kernels/group_norm.h"

namespace optimcore::detail::cuda {

/// `Direction` is GroupNormForward or GroupNormBackward.
template <class Direction>
void group_norm(Direction pass, void* stream);

}  // namespace optimcore::detail::cuda
