// Where the elements of a sharded parameter are.
#pragma once

#include "optimcore/tensor.h"

namespace optimcore::detail {

/// The ranks that hold the different parts of a tensor.
struct ShardGroup {
  std::int64_t id = 0;  ///< Tensors with the same id are sharded over the same ranks.
  int rank = 0, size = 1;
  std::uint64_t cut_axes = 0;  ///< A bit for each of the tensor's axes.
};

/// Where a local tensor lies within the whole one.
struct Placement {
  Dims whole_shape;
  Dims offset;  ///< Of its first element. Only rounding noise depends on it.
  ShardGroup group = {};
};

}  // namespace optimcore::detail
