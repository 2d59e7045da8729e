#include "optim/cpu/instantiate.h"
#include "optim/rules/schedule_free.h"

namespace optimcore::detail {

OPTIMCORE_CPU_ELEMENTWISE(AdamWScheduleFree)

}  // namespace optimcore::detail
