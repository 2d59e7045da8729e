#include "cpu/chunks.h"

namespace optimcore::detail::cpu {

#define OPTIMCORE_KEEPING Plain
OPTIMCORE_ALL_STEPS
#undef OPTIMCORE_KEEPING

}  // namespace optimcore::detail::cpu
