// Choosing group norm's tiles. They depend on the shape and the backend alone, and so do results.
#pragma once

#include "kernels/group_tiles.h"

namespace optimcore::detail {

/// Completes `tiling`, whose shape and layout are set.
void choose_tiles(GroupTiling& tiling, const Item<kGroupNormOperands>& item, bool on_cuda);

}  // namespace optimcore::detail
