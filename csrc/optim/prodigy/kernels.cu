#include "optim/cuda/instantiate.cuh"
#include "optim/prodigy/kernels.h"

namespace optimcore::detail {

OPTIMCORE_CUDA_ELEMENTWISE(Prodigy)

namespace cuda {
OPTIMCORE_REDUCE(MeasureProgress)
OPTIMCORE_DECIDE(UpdateEstimate)
OPTIMCORE_DECIDE(UseEstimate)
}  // namespace cuda

}  // namespace optimcore::detail
