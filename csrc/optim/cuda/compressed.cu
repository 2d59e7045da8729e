#include "backend/cuda/multi_tensor_apply.cuh"
#include "grad/kernels.h"

namespace optimcore::detail::cuda {

#define OPTIMCORE_POLICY Compressed
OPTIMCORE_ALL_STEPS
#undef OPTIMCORE_POLICY

}  // namespace optimcore::detail::cuda
