// Where the elements of a parameter are, when ranks share it.
#pragma once

#include <span>
#include <vector>

#include "optimcore/tensor.h"

namespace optimcore::detail {

/// A range of indices along each axis.
struct Box {
  Dims offset, shape;

  static Box all_of(const Dims& shape);
  /// That part of a tensor.
  Tensor in(Tensor tensor) const;
};

/// The ranks along one axis of a mesh divide one axis of a tensor, as `torch.chunk` would.
struct MeshCut {
  int ranks, axis;
  std::int64_t blocks;  ///< A strided shard takes its share of each of this many blocks.
};

/// What one rank holds of a tensor.
struct Shard {
  /// Elements that lie together both in the shard and in the whole tensor.
  struct Block {
    Box in_shard, in_whole;
  };

  Dims shape;
  std::vector<Block> blocks;

  /// Ranks are numbered through the `cuts` in row-major order. Along the `summed_axes`, a bit for
  /// each, a statistic has length 1, and every rank has all of it.
  static Shard of(const Dims& whole_shape, std::span<const MeshCut> cuts, int rank,
                  std::uint64_t summed_axes = 0);
};

struct RankGroup {
  std::int64_t id = 0;  ///< Groups of the same ranks have the same id.
  int rank = 0, size = 1;
};

struct Placement {
  Dims whole_shape;
  Dims offset;                 ///< Of the shard's first element. Only rounding noise depends on it.
  std::uint64_t cut_axes = 0;  ///< A bit for each of the tensor's axes.
  std::vector<MeshCut> cuts = {};
  RankGroup shards = {};    ///< The ranks that hold the other elements.
  RankGroup replicas = {};  ///< The ranks that hold the same ones, and have the same gradient.

  static Placement of(const Dims& whole_shape, std::vector<MeshCut> cuts, RankGroup shards,
                      RankGroup replicas);
};

}  // namespace optimcore::detail
