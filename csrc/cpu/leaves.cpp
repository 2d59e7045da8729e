#include "cpu/chunks.h"

namespace optimcore::detail::cpu {

OPTIMCORE_ALL_MAPS
OPTIMCORE_ALL_REDUCTIONS

}  // namespace optimcore::detail::cpu
