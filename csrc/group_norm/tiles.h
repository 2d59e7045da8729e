// How group norm's work is cut up. A tile is one sample's slab of channels over a span of
// positions. Each tile measures two sums for each of its channels, these are added up by group,
// and the tile is then written. A tile that holds whole groups does both in one visit, and so does
// a cluster of CUDA blocks whose tiles hold them together.
#pragma once

#include "backend/divisor.h"
#include "backend/scalars.h"

namespace optimcore::detail {

enum GroupNormOperand : std::uint8_t { kInput, kOutput, kUpstream, kGroupNormOperands };

/// The most channels in a slab.
inline constexpr int kCpuSlab = 1024;
inline constexpr int kCudaSlab = 256;

/// CUDA: the bytes in one asynchronous copy to shared memory, and the most that a block stages
/// before its span is rounded up.
inline constexpr int kPieceBytes = 16;
inline constexpr int kMostStagedBytes = 160 << 10;

/// Backward on 16-bit data is bound by arithmetic, and needs the blocks that staging would
/// displace.
constexpr bool gains_from_staging(bool backward, int element_bytes) {
  return !backward || element_bytes == 4;
}

struct alignas(16) TwoSums {
  double first, second;

  OPTIMCORE_DEVICE_INLINE void add(TwoSums other) {
    first += other.first;
    second += other.second;
  }
};

/// Adds up `sums(i)` for every `stride`th `i` from `first` to below `end`. `kUnroll` loads are
/// issued before any is used, so a GPU thread waits once for them all.
template <int kUnroll, class Sums>
OPTIMCORE_DEVICE_INLINE TwoSums sum_unrolled(int first, int end, int stride, Sums sums) {
  TwoSums total{};
  OPTIMCORE_NO_UNROLL
  for (int i = first; i < end; i += kUnroll * stride) {
    std::array<TwoSums, kUnroll> loaded{};
    OPTIMCORE_UNROLL
    for (int k = 0; k < kUnroll; ++k) {
      if (i + k * stride < end) loaded[k] = sums(i + k * stride);
    }
    for (const TwoSums& each : loaded) total.add(each);
  }
  return total;
}

struct GroupTile {
  std::int64_t sample;
  std::int64_t origin;  ///< Its first element.
  int slab, span;
  int first_channel, channels, positions;
};

struct GroupTiling {
  std::int64_t samples, positions, sample_size;
  int channels, groups, per_group;
  bool channels_last;

  int slab_channels, slabs, span_positions, spans;
  int max_partials;  ///< The most tiles that share a group.

  int width;       ///< CUDA: the elements that a thread takes in one access.
  bool clustered;  ///< CUDA: whether a slab's spans form a cluster, and so need only one visit.
  int prefetched;  ///< CUDA: each block's share of an input that the L2 cache can hold, or zero.
  bool launches_late;    ///< CUDA: whether its first launch waits until the one before has ended.
  int staged;            ///< CUDA: the bytes of an input's tile if shared memory holds it, or zero.
  int phases;            ///< CUDA: the teams of threads that share a channel's positions.
  int team_shift;        ///< CUDA, channels first: a team is 2 to this many threads.
  int group_team_shift;  ///< CUDA: the same for the team that adds up a group's sums.

  Divisor by_per_group, by_slab_channels, by_slabs, by_spans;
  Divisor by_gap;     ///< CUDA: the positions from one of a thread's accesses to its next.
  Divisor by_row;     ///< CUDA, channels last: the threads that share a position.
  Divisor by_pieces;  ///< CUDA, staged: the pieces in a tile's row.

  constexpr bool takes_one_visit() const { return max_partials == 1 || clustered; }
  constexpr std::int64_t tiles_per_sample() const { return std::int64_t{slabs} * spans; }
  /// The elements of a full tile that are neighbours in memory.
  constexpr int row_length() const { return channels_last ? slab_channels : span_positions; }
  constexpr std::int64_t channel_stride() const { return channels_last ? 1 : positions; }

  /// Tiles that follow each other are neighbours in memory, or in a cluster.
  OPTIMCORE_DEVICE_INLINE GroupTile tile(std::uint32_t number) const {
    const bool by_slab = channels_last && !clustered;
    const int row = number / (by_slab ? by_slabs : by_spans);
    const int sample = row / (by_slab ? by_spans : by_slabs);
    const int fast = static_cast<int>(number) - row * (by_slab ? slabs : spans);
    const int slow = row - sample * (by_slab ? spans : slabs);
    GroupTile t{sample, 0, by_slab ? fast : slow, by_slab ? slow : fast, 0, 0, 0};
    const std::int64_t first_position = std::int64_t{t.span} * span_positions;
    t.first_channel = t.slab * slab_channels;
    t.channels =
        channels - t.first_channel < slab_channels ? channels - t.first_channel : slab_channels;
    t.positions =
        positions - first_position < span_positions ? positions - first_position : span_positions;
    t.origin =
        start_of(t.sample, t.first_channel) + first_position * (channels_last ? channels : 1);
    return t;
  }

  OPTIMCORE_DEVICE_INLINE std::int64_t start_of(std::int64_t sample, int channel) const {
    return sample * sample_size + channel * channel_stride();
  }

  /// The tile's channels, counted from its first, that are in `group`.
  struct Channels {
    int begin, end;
  };
  OPTIMCORE_DEVICE_INLINE Channels within(const GroupTile& t, int group) const {
    const int begin = group * per_group - t.first_channel;
    return {begin > 0 ? begin : 0, begin + per_group < t.channels ? begin + per_group : t.channels};
  }

  OPTIMCORE_DEVICE_INLINE int first_slab(int group) const {
    return group * per_group / by_slab_channels;
  }
  OPTIMCORE_DEVICE_INLINE int partial_of(const GroupTile& t, int group) const {
    return (t.slab - first_slab(group)) * spans + t.span;
  }
  OPTIMCORE_DEVICE_INLINE int partials_of(int group) const {
    return (((group + 1) * per_group - 1) / by_slab_channels - first_slab(group) + 1) * spans;
  }
};

/// What a visit to a tile does.
struct Visit {
  bool measures;
  bool writes;
};

}  // namespace optimcore::detail
