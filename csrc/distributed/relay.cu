#include "backend/cuda/index_loop.cuh"
#include "distributed/relay.h"

namespace optimcore::detail::cuda {

OPTIMCORE_INDEX_LOOP(CopySums)

}  // namespace optimcore::detail::cuda
