#include "backend/cpu/multi_tensor_apply.h"
#include "grad/kernels.h"

namespace optimcore::detail::cpu {

#define OPTIMCORE_POLICY FullPrecision
OPTIMCORE_ALL_STEPS
#undef OPTIMCORE_POLICY

}  // namespace optimcore::detail::cpu
