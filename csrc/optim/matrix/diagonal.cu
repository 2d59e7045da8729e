#include "backend/cuda/decide.cuh"
#include "optim/matrix/diagonal.h"

namespace optimcore::detail::cuda {

OPTIMCORE_DECIDE(AddToDiagonal)

}  // namespace optimcore::detail::cuda
