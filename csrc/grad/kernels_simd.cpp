#include "backend/cpu/multi_tensor_apply.h"
#include "backend/cpu/reduce_units.h"
#include "grad/kernels.h"

namespace optimcore::detail::cpu {

OPTIMCORE_ALL_MAPS
OPTIMCORE_ALL_REDUCTIONS
OPTIMCORE_ALL_UNIT_REDUCTIONS

}  // namespace optimcore::detail::cpu
