#include "cuda/group_norm.cuh"

namespace optimcore::detail::cuda {

bool has_clusters() { return abilities_of(fold_slots<GroupNormForward>).clusters; }

template void group_norm(GroupNormForward, void*);

}  // namespace optimcore::detail::cuda
