#include "backend/cpu/multi_tensor_apply.h"
#include "optim/tracking/kernels.h"

namespace optimcore::detail::cpu {

OPTIMCORE_TRACKING_KERNELS

}  // namespace optimcore::detail::cpu
