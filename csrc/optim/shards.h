// Parameters that are spread over several ranks.
#pragma once

#include <functional>
#include <span>

#include "optimcore/tensor.h"

namespace optimcore::detail {

/// The ranks that hold the different parts of a tensor.
struct ShardGroup {
  std::int64_t id = 0;  ///< Tensors with the same id are spread over the same ranks.
  int rank = 0, size = 1;
  std::uint64_t cut_axes = 0;  ///< A bit for each of the tensor's axes.
};

/// Where a local tensor lies within the whole one.
struct Shard {
  Dims whole_shape;
  Dims offset;
  ShardGroup group = {};
};

/// A tensor whose `axes`, a bit for each, are spread as those of the parameter at `position` are.
/// Both views are row-major, and `whole` has memory only on the rank that is its `owner`.
struct Transfer {
  std::uint32_t position;
  int owner;
  std::uint64_t axes;
  Tensor local, whole;
};

enum class Collective : std::uint8_t { gather, scatter, sum };

/// Copies all ranks' parts to the owners, or back, in the stream's order. All transfers of one call
/// have the same `ShardGroup`, except for a `sum`. That adds each `local` up, in place, over the
/// ranks among which its parameter's `axes` are cut.
using Exchange = std::function<void(Collective, std::span<const Transfer>)>;

}  // namespace optimcore::detail
