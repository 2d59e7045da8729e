#include "group_norm/cuda/driver.cuh"

namespace optimcore::detail::cuda {

template void group_norm(GroupNormBackward, void*);

}  // namespace optimcore::detail::cuda
