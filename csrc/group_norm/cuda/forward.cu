#include "group_norm/cuda/driver.cuh"

namespace optimcore::detail::cuda {

TilingLimits tiling_limits() {
  return {capabilities_of(reduce_partials<GroupNormForward>).clusters,
          static_cast<std::int64_t>(current_gpu().l2_bytes)};
}

template void group_norm(GroupNormForward, void*);

}  // namespace optimcore::detail::cuda
