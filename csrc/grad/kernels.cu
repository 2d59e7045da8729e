#include "backend/cuda/decide.cuh"
#include "backend/cuda/multi_tensor_apply.cuh"
#include "backend/cuda/reduce_units.cuh"
#include "grad/kernels.h"

namespace optimcore::detail::cuda {

OPTIMCORE_ALL_MAPS
OPTIMCORE_ALL_REDUCTIONS
OPTIMCORE_ALL_UNIT_REDUCTIONS
OPTIMCORE_ALL_DECISIONS

}  // namespace optimcore::detail::cuda
