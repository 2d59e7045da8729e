#include "optim/cpu/instantiate.h"
#include "optim/prodigy/kernels.h"

namespace optimcore::detail {

OPTIMCORE_CPU_ELEMENTWISE(Prodigy)

namespace cpu {
OPTIMCORE_REDUCE(MeasureProgress)
}  // namespace cpu

}  // namespace optimcore::detail
