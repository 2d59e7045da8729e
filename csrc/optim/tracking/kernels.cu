#include "backend/cuda/decide.cuh"
#include "backend/cuda/multi_tensor_apply.cuh"
#include "optim/tracking/kernels.h"

namespace optimcore::detail::cuda {

OPTIMCORE_TRACKING_KERNELS
OPTIMCORE_DECIDE(CollectSquares)
OPTIMCORE_DECIDE(ReportTrackedNorms)

}  // namespace optimcore::detail::cuda
