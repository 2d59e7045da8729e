#include "backend/cuda/decide.cuh"
#include "optim/traced.h"

namespace optimcore::detail::cuda {

OPTIMCORE_DECIDE(FillInOptions)

}  // namespace optimcore::detail::cuda
