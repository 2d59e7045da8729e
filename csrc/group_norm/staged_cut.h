// Choosing tiles that Hopper stages in shared memory (group_norm/cuda/staged.cuh).
#pragma once

#include <optional>

#include "group_norm/tiles.h"

namespace optimcore::detail {

/// A slab of whole groups, and the blocks of the cluster that shares it.
struct StagedCut {
  std::int64_t slab, spans;
};

/// Nothing where reading the input twice is faster. A `small` input fits in the L2 cache.
std::optional<StagedCut> staged_cut(const GroupTiling& shape, int element_bytes, bool backward,
                                    bool small);

}  // namespace optimcore::detail
