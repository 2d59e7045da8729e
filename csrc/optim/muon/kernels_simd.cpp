#include "backend/cpu/multi_tensor_apply.h"
#include "backend/cpu/reduce_units.h"
#include "optim/muon/kernels.h"

namespace optimcore::detail::cpu {

OPTIMCORE_MUON_KERNELS

}  // namespace optimcore::detail::cpu
