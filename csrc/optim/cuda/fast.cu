#include "backend/cuda/multi_tensor_apply.cuh"
#include "grad/kernels.h"

namespace optimcore::detail::cuda {

#define OPTIMCORE_LEAN(Rule)                      \
  OPTIMCORE_MAP(ApplyLean<Rule, DType::bfloat16>) \
  OPTIMCORE_MAP(ApplyLean<Rule, DType::int8>)
OPTIMCORE_ELEMENTWISE_RULES(OPTIMCORE_LEAN)

}  // namespace optimcore::detail::cuda
