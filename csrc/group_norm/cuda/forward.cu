#include "group_norm/cuda/driver.cuh"

namespace optimcore::detail::cuda {

bool has_clusters() { return capabilities_of(reduce_partials<GroupNormForward>).clusters; }

template void group_norm(GroupNormForward, void*);

}  // namespace optimcore::detail::cuda
