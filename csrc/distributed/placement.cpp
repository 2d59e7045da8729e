#include "distributed/placement.h"

#include <algorithm>

#include "core/layout.h"

namespace optimcore::detail {
namespace {

/// Some indices of one axis, as runs of consecutive ones.
struct Indices {
  std::vector<std::pair<std::int64_t, std::int64_t>> runs;  ///< Each one's first, and its length.
  std::int64_t count = 0;

  void add(std::int64_t first, std::int64_t length) {
    if (length > 0) runs.emplace_back(first, length);
    count += std::max<std::int64_t>(length, 0);
  }

  /// Adds chunk `index` of that many `chunks` of other indices.
  void add_chunk(const Indices& others, std::int64_t chunks, std::int64_t index) {
    const std::int64_t size = ceil_div(others.count, chunks);
    std::int64_t start = index * size;
    for (const auto& [first, length] : others.runs) {
      const std::int64_t skipped = std::max<std::int64_t>(start, 0);
      add(first + skipped, std::min(start + size, length) - skipped);
      start -= length;
    }
  }

  Indices share_of(const MeshCut& cut, int rank) const {
    Indices share;
    for (std::int64_t k = 0; k < cut.blocks; ++k) {
      Indices block;
      block.add_chunk(*this, cut.blocks, k);
      share.add_chunk(block, cut.ranks, rank);
    }
    return share;
  }
};

Indices indices_along(int axis, std::int64_t length, std::span<const MeshCut> cuts, int rank) {
  Indices indices;
  indices.add(0, length);
  std::vector<std::pair<MeshCut, int>> postponed;
  for (std::size_t k = 0; k < cuts.size(); ++k) {
    if (cuts[k].axis != axis) continue;
    int later_ranks = 1, later_parts = 1;
    for (const MeshCut& later : cuts.subspan(k + 1)) {
      later_ranks *= later.ranks;
      later_parts *= later.axis == axis ? later.ranks : 1;
    }
    const int coordinate = rank / later_ranks % cuts[k].ranks;
    // FSDP2 uses a strided cut to say that it divides what tensor parallelism has cut.
    if (cuts[k].blocks > 1 && cuts[k].blocks == later_parts) {
      postponed.push_back({{cuts[k].ranks, axis, 1}, coordinate});
    } else {
      indices = indices.share_of(cuts[k], coordinate);
    }
  }
  for (const auto& [cut, coordinate] : postponed) indices = indices.share_of(cut, coordinate);
  return indices;
}

}  // namespace

Box Box::all_of(const Dims& shape) {
  Box box{shape, shape};
  std::ranges::fill(box.offset, 0);
  return box;
}

Tensor Box::in(Tensor tensor) const {
  for (std::size_t axis = 0; axis < shape.size(); ++axis)
    tensor.data = static_cast<char*>(tensor.data) + offset[axis] * tensor.strides[axis];
  tensor.shape = shape;
  return tensor;
}

Shard Shard::of(const Dims& whole_shape, std::span<const MeshCut> cuts, int rank,
                std::uint64_t summed_axes) {
  const Box all = Box::all_of(whole_shape);
  Shard shard{whole_shape, {{all, all}}};
  for (int axis = 0; axis < std::ssize(whole_shape); ++axis) {
    const Indices indices = (summed_axes >> axis & 1U) != 0
                                ? indices_along(axis, 1, {}, 0)
                                : indices_along(axis, whole_shape[axis], cuts, rank);
    std::vector<Block> blocks;
    for (Block block : shard.blocks) {
      for (const auto& [first, length] : indices.runs) {
        block.in_whole.offset[axis] = first;
        block.in_whole.shape[axis] = block.in_shard.shape[axis] = length;
        blocks.push_back(block);
        block.in_shard.offset[axis] += length;
      }
    }
    shard.shape[axis] = indices.count;
    shard.blocks = std::move(blocks);
  }
  return shard;
}

Placement Placement::of(const Dims& whole_shape, std::vector<MeshCut> cuts, RankGroup shards,
                        RankGroup replicas) {
  const Shard own = Shard::of(whole_shape, cuts, shards.rank);
  const Box first = own.blocks.empty() ? Box::all_of(whole_shape) : own.blocks[0].in_whole;
  std::uint64_t cut_axes = 0;
  for (const MeshCut& cut : cuts) cut_axes |= std::uint64_t{1} << cut.axis;
  return {whole_shape, first.offset, cut_axes, std::move(cuts), shards, replicas};
}

}  // namespace optimcore::detail
