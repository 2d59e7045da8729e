#include "cuda/chunks.cuh"

namespace optimcore::detail::cuda {

#define OPTIMCORE_KEEPING Plain
OPTIMCORE_ALL_STEPS
#undef OPTIMCORE_KEEPING

}  // namespace optimcore::detail::cuda
