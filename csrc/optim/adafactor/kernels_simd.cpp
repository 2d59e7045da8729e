#include "backend/cpu/multi_tensor_apply.h"
#include "backend/cpu/reduce_units.h"
#include "optim/adafactor/kernels.h"

namespace optimcore::detail::cpu {

OPTIMCORE_ADAFACTOR_KERNELS

}  // namespace optimcore::detail::cpu
