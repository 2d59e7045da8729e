#include "group_norm/staged_cut.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "backend/cuda/tuning.h"
#include "core/layout.h"

namespace optimcore::detail {
namespace {

using std::int64_t;

// Measured on an H100.

/// Its multiprocessors, and those that it can use for clusters of more than two blocks.
constexpr int64_t kProcessors = 132, kClusteredProcessors = 120;
/// Larger clusters of blocks that each fill a multiprocessor do not all run at once.
constexpr int64_t kLargestFullCluster = 6;
/// The bytes of a tile that let three blocks share a multiprocessor, and two. Some can then compute
/// while others load. 16-bit data has so much to compute that it needs three.
constexpr int64_t kThreeResident = 56 << 10, kTwoResident = 82 << 10;
/// Channels first: tiles are sized to give this many blocks, within a range of bytes.
constexpr int64_t kWantedBlocks = 400, kLeastTileBytes = 12 << 10, kUsualTileBytes = 32 << 10;
/// Channels last: the bytes that make it worth adding a block to a cluster.
constexpr int64_t kSmallestShare = 16 << 10;
/// The fewest positions in a span with channels first, and in a sample with channels last.
constexpr int64_t kShortestSpan = 128, kFewestRows = 64;
/// Memory is read in sectors of this many bytes.
constexpr int64_t kSector = 32;

class Cutter {
 public:
  Cutter(const GroupTiling& shape, int element_bytes, bool backward)
      : t_(shape),
        size_(element_bytes),
        channel_bytes_(shape.positions * element_bytes * (backward ? 2 : 1)),
        total_bytes_(shape.samples * shape.channels * channel_bytes_),
        resident_(element_bytes == 2 ? kThreeResident : kTwoResident) {}

  std::optional<StagedCut> channels_first() const {
    const int64_t tile = std::clamp(total_bytes_ / kWantedBlocks, kLeastTileBytes, kUsualTileBytes);
    const int64_t slab = filling(t_.per_group, tile);
    const int64_t spans = std::min(ceil_div(bytes(slab), tile), t_.positions / kShortestSpan);
    return if_within(resident_, slab, spans);
  }

  /// With channels last a block has much to set up, so each multiprocessor gets only one.
  std::optional<StagedCut> small_channels_last() const {
    const bool too_few = 2 * slabs(usual_slab()) * kLargestFullCluster < kProcessors;
    const int64_t slab = doubled(too_few ? narrow_slab() : usual_slab(),
                                 [&](int64_t now) { return slabs(now) > kProcessors; });
    const int64_t room = 3 * slabs(slab) > kProcessors ? kProcessors : kClusteredProcessors;
    const int64_t worthwhile = std::max<int64_t>(bytes(slab) / kSmallestShare, 1);
    // Large tiles that leave half of the GPU idle are slower than two launches.
    const int64_t most =
        std::clamp<int64_t>(2 * total_bytes_ / kProcessors, kUsualTileBytes, kMostStagedBytes);
    return if_within(most, slab, std::min({room / slabs(slab), worthwhile, kLargestFullCluster}));
  }

  std::optional<StagedCut> large_channels_last() const {
    const bool too_wide = size_ > 2 && bytes(usual_slab()) > cuda::kLargestCluster * resident_;
    const int64_t slab = filling(too_wide ? narrow_slab() : usual_slab(), kThreeResident);
    const auto spans = std::bit_ceil<std::uint64_t>(ceil_div(bytes(slab), kThreeResident));
    return if_within(resident_, slab, static_cast<int64_t>(spans));
  }

 private:
  int64_t bytes(int64_t slab) const { return slab * channel_bytes_; }
  int64_t slabs(int64_t slab) const { return t_.samples * ceil_div(t_.channels, slab); }

  template <class Predicate>
  int64_t doubled(int64_t slab, Predicate wants_more) const {
    while (2 * slab <= std::min(t_.channels, kCudaSlab) && wants_more(slab)) slab *= 2;
    return std::min<int64_t>(slab, t_.channels);
  }
  int64_t filling(int64_t slab, int64_t tile) const {
    return doubled(slab, [&](int64_t now) { return bytes(2 * now) <= tile; });
  }

  /// Channels last: its rows are whole sectors, and at least two.
  int64_t usual_slab() const {
    return doubled(std::lcm<int64_t>(t_.per_group, kSector / size_),
                   [&](int64_t now) { return now * size_ < 2 * kSector; });
  }
  /// Half of that, if its rows are long enough to bear wasting part of a sector.
  int64_t narrow_slab() const {
    const int64_t usual = usual_slab(), row = usual * size_;
    const bool halves = usual / 2 % t_.per_group == 0 && row % kSector == 0 && row >= 4 * kSector;
    return halves ? usual / 2 : usual;
  }

  std::optional<StagedCut> if_within(int64_t tile, int64_t slab, int64_t spans) const {
    spans = std::min<int64_t>(spans, cuda::kLargestCluster);
    if (slab > kCudaSlab || bytes(slab) > spans * tile) return std::nullopt;
    return StagedCut{slab, spans};
  }

  const GroupTiling& t_;
  int64_t size_;
  int64_t channel_bytes_;  ///< What one channel of one sample takes in shared memory.
  int64_t total_bytes_;
  int64_t resident_;
};

}  // namespace

std::optional<StagedCut> staged_cut(const GroupTiling& shape, int element_bytes, bool backward,
                                    bool small) {
  if (!gains_from_staging(backward, element_bytes) || (backward && small)) return std::nullopt;
  const Cutter cutter(shape, element_bytes, backward);
  if (!shape.channels_last) return cutter.channels_first();
  if (shape.positions < kFewestRows) return std::nullopt;
  return small ? cutter.small_channels_last() : cutter.large_channels_last();
}

}  // namespace optimcore::detail
