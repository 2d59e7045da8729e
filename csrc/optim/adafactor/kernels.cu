#include "backend/cuda/decide.cuh"
#include "backend/cuda/index_loop.cuh"
#include "backend/cuda/multi_tensor_apply.cuh"
#include "backend/cuda/reduce_units.cuh"
#include "optim/adafactor/kernels.h"

namespace optimcore::detail::cuda {

OPTIMCORE_ADAFACTOR_KERNELS
OPTIMCORE_INDEX_LOOP(AddPartials)
OPTIMCORE_INDEX_LOOP(MoveStatistics)
OPTIMCORE_INDEX_LOOP(FindStackRowFactors)
OPTIMCORE_INDEX_LOOP(MoveFilterStatistics<1>)
OPTIMCORE_INDEX_LOOP(MoveFilterStatistics<3>)
OPTIMCORE_DECIDE(PrepareStep<AdafactorFormula>)
OPTIMCORE_DECIDE(FindStepSizes)

}  // namespace optimcore::detail::cuda
