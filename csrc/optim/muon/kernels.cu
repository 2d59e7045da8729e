#include "backend/cuda/decide.cuh"
#include "backend/cuda/multi_tensor_apply.cuh"
#include "backend/cuda/reduce_units.cuh"
#include "optim/muon/kernels.h"

namespace optimcore::detail::cuda {

OPTIMCORE_MUON_KERNELS
OPTIMCORE_DECIDE(PrepareStep<Muon>)
OPTIMCORE_DECIDE(FindNormalizers)
OPTIMCORE_DECIDE(FindInputFactors)

}  // namespace optimcore::detail::cuda
