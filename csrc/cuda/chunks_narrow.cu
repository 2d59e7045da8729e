#include "cuda/chunks.cuh"

namespace optimcore::detail::cuda {

#define OPTIMCORE_KEEPING Narrow
OPTIMCORE_ALL_STEPS
#undef OPTIMCORE_KEEPING

}  // namespace optimcore::detail::cuda
