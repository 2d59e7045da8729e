#include "backend/cuda/multi_tensor_apply.cuh"
#include "optim/state/recode_kernel.h"

namespace optimcore::detail::cuda {

OPTIMCORE_MAP(Recode)

}  // namespace optimcore::detail::cuda
