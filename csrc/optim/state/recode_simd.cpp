#include "backend/cpu/multi_tensor_apply.h"
#include "optim/state/recode_kernel.h"

namespace optimcore::detail::cpu {

OPTIMCORE_MAP(Recode)

}  // namespace optimcore::detail::cpu
