#include "optim/cuda/instantiate.cuh"
#include "optim/schedule_free/kernels.h"

namespace optimcore::detail {

OPTIMCORE_CUDA_ELEMENTWISE(AdamWScheduleFree)

namespace cuda {
OPTIMCORE_DECIDE(AdvanceGroups)
OPTIMCORE_DECIDE(PrepareSwitch)
}  // namespace cuda

}  // namespace optimcore::detail
