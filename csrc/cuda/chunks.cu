#include "cuda/chunks.cuh"

namespace optimcore::detail::cuda {

OPTIMCORE_ALL_MAPS
OPTIMCORE_ALL_REDUCTIONS

}  // namespace optimcore::detail::cuda
