// Choosing group norm's tiles. They depend on the layout and the device alone, and so do results.
#pragma once

#include "group_norm/tiles.h"

namespace optimcore::detail {

struct TilingLimits {
  bool has_clusters;
  std::int64_t l2_bytes;
};

/// These complete `tiling`, whose shape and layout are set.
void tile_for_cpu(GroupTiling& tiling);
void tile_for_cuda(GroupTiling& tiling, const TensorEntry<kGroupNormOperands>& entry,
                   const TilingLimits& gpu);

}  // namespace optimcore::detail
