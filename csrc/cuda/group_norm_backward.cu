#include "cuda/group_norm.cuh"

namespace optimcore::detail::cuda {

template void group_norm(GroupNormBackward, void*);

}  // namespace optimcore::detail::cuda
