#include "group_norm/tiling.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "backend/cuda/tuning.h"
#include "core/layout.h"
#include "group_norm/staged_cut.h"

namespace optimcore::detail {
namespace {

using std::int64_t;

// CUDA's thresholds, measured on an H100.

/// Blocks that run at once on a large GPU. A small input is spread over one such wave.
constexpr int64_t kWave = 512;
/// The range of a tile's elements: enough to hide a block's barriers, few enough to stay in cache.
constexpr int64_t kSmallestTile = 4096;
constexpr int64_t kLargestTile = 65536;
/// A slab of up to this many elements is always one tile, which saves the second launch.
constexpr int64_t kAlwaysOneTile = 12288;
/// Channels last: above this many elements, wide slabs matter more than slabs of whole groups.
constexpr int64_t kLargeInput = 8 << 20;
/// Channels first: the elements from which a slab is shared by a cluster of two blocks.
constexpr int64_t kClusteredSlab = 32768;
/// Channels last: clusters pay from this many bytes, when the input no longer fits the L2 cache.
constexpr int64_t kClusteredBytes = 64 << 20;

/// An input of up to about half the L2 cache is prefetched whole.
bool is_prefetched(int64_t bytes, const TilingLimits& gpu) {
  return bytes <= gpu.l2_bytes / 25 * 12;
}

/// Even slabs of at most `most` channels, each a multiple of `multiple`.
int even_slab(const GroupTiling& t, int most, int multiple) {
  return ceil_div(ceil_div(t.channels, ceil_div(t.channels, most)), multiple) * multiple;
}

/// A slab of about `wanted` channels in whole `units`, or an even one if a unit is over `most`.
int slab_in_units(const GroupTiling& t, int64_t unit, int64_t wanted, int most) {
  if (unit > most) return even_slab(t, most, 16);
  return std::clamp<int64_t>(ceil_div(wanted, unit), 1, most / unit) * unit;
}

void cut_spans(GroupTiling& t, int64_t spans) {
  const int multiple = t.channels_last ? 1 : 64;
  t.span_positions =
      std::max<int64_t>(ceil_div(ceil_div(t.positions, spans), multiple), 1) * multiple;
}

/// Spans that give tiles of about `elements`, or one if that gives at most `whole`.
void cut_positions(GroupTiling& t, int slab, int64_t elements, int64_t whole) {
  t.slab_channels = std::min(slab, t.channels);
  const int64_t size = t.slab_channels * t.positions;
  cut_spans(t, size <= whole ? 1 : std::max<int64_t>(size / elements, 2));
}

void count_tiles(GroupTiling& t) {
  t.slabs = ceil_div(t.channels, t.slab_channels);
  t.spans = std::max<int64_t>(ceil_div(t.positions, t.span_positions), 1);
  const bool whole_groups = t.slab_channels % t.per_group == 0;
  t.max_partials = t.spans * (whole_groups ? 1 : ceil_div(t.per_group - 1, t.slab_channels) + 1);
  t.by_per_group = Divisor(t.per_group);
  t.by_slab_channels = Divisor(t.slab_channels);
  t.by_slabs = Divisor(t.slabs);
  t.by_spans = Divisor(t.spans);
}

bool is_aligned(const TensorEntry<kGroupNormOperands>& entry) {
  return std::ranges::all_of(
      entry.data, [](char* data) { return reinterpret_cast<std::uintptr_t>(data) % 16 == 0; });
}

int width_for(const GroupTiling& t, const TensorEntry<kGroupNormOperands>& entry) {
  const int bytes = size_of(entry.dtype[kInput]);
  if (!entry.dense || bytes == 8 ||
      (t.channels_last ? t.channels : t.positions) % cuda::kVector != 0)
    return 1;
  const bool wide = bytes == 2 && !t.channels_last && entry.data[kUpstream] == nullptr &&
                    t.positions % cuda::kWideVector == 0 && is_aligned(entry);
  return wide ? cuda::kWideVector : cuda::kVector;
}

void cut_for_blocks(GroupTiling& t, const TensorEntry<kGroupNormOperands>& entry) {
  const int bytes = size_of(entry.dtype[kInput]);
  const int64_t elements = std::clamp<int64_t>(entry.count / kWave, kSmallestTile, kLargestTile);
  const int64_t whole = std::max<int64_t>(elements * 13 / 10, kAlwaysOneTile);
  if (!t.channels_last) {
    return cut_positions(t,
                         slab_in_units(t, t.per_group, elements / 3 / (t.positions + 1), kCudaSlab),
                         elements, whole);
  }
  // A slab of whole groups saves a launch, but a narrow one wastes much of each access.
  const int unit = std::lcm(t.per_group, t.width);
  int slab = slab_in_units(t, unit, std::max<int64_t>(64 / bytes, elements / 2 / (t.positions + 1)),
                           kCudaSlab);
  if (slab * t.positions > whole) {
    slab = entry.count <= kLargeInput ? slab_in_units(t, unit, 128 / bytes, kCudaSlab)
                                      : even_slab(t, kCudaSlab, 16);
  } else if (entry.data[kUpstream] == nullptr && slab * bytes % 32 == 16 && 2 * slab <= kCudaSlab &&
             entry.count >= kWave * slab * t.positions) {
    // Going forward, half as many blocks do better if that lets them have whole sectors of memory.
    return cut_positions(t, 2 * slab, 2 * elements, 2 * whole);
  }
  cut_positions(t, slab, elements, whole);
}

/// Gives whole groups to a cluster, where the L2 cache then serves more of the second reading.
void cut_for_clusters(GroupTiling& t, const TensorEntry<kGroupNormOperands>& entry) {
  const int size = size_of(entry.dtype[kInput]);
  const bool one_span = t.span_positions >= t.positions;
  if (!t.channels_last) {
    const bool whole_groups = t.slab_channels % t.per_group == 0;
    if (!one_span || !whole_groups || t.slab_channels * t.positions < kClusteredSlab) return;
    cut_spans(t, 2);
    t.clustered = t.span_positions < t.positions;
    return;
  }
  if (one_span || entry.count * size < kClusteredBytes) return;
  constexpr int64_t kCachedTile = 56 << 10;
  const int bytes = entry.data[kUpstream] != nullptr ? 2 * size : size;
  for (const int row_bytes : {128, 64}) {
    const int slab = row_bytes / size;
    const auto spans =
        std::bit_ceil<std::uint64_t>(ceil_div(slab * t.positions * bytes, kCachedTile));
    if (slab % t.per_group != 0 || slab > t.channels || spans > cuda::kLargestCluster) continue;
    t.slab_channels = slab;
    cut_spans(t, static_cast<int64_t>(spans));
    t.clustered = spans > 1;
    return;
  }
}

/// Whether tiles are to be staged in shared memory. If so it cuts them.
bool cut_for_staging(GroupTiling& t, const TensorEntry<kGroupNormOperands>& entry,
                     const TilingLimits& gpu) {
  const int size = size_of(entry.dtype[kInput]);
  const bool backward = entry.data[kUpstream] != nullptr;
  if (entry.count == 0 || !is_aligned(entry) ||
      (t.channels_last ? t.channels : t.positions) * size % kPieceBytes != 0)
    return false;
  const auto cut = staged_cut(t, size, backward, is_prefetched(entry.count * size, gpu));
  if (!cut) return false;
  t.slab_channels = static_cast<int>(cut->slab);
  cut_spans(t, cut->spans);
  t.span_positions = at_most(t.positions, t.span_positions);
  t.clustered = t.span_positions < t.positions;
  t.staged = t.slab_channels * t.span_positions * size;
  t.by_pieces = Divisor(t.row_length() * size / kPieceBytes);
  return true;
}

/// Teams and phases that leave few threads idle, with several accesses for each thread to make.
void form_teams(GroupTiling& t) {
  const unsigned peers = std::min({t.per_group, t.slab_channels, 32});
  t.group_team_shift = static_cast<int>(std::bit_width(peers)) - 1;
  if (t.channels_last) {
    t.phases = cuda::kThreads / (t.slab_channels / t.width);
    t.by_gap = Divisor(t.phases);
    t.by_row = Divisor(t.slab_channels / t.width);
    return;
  }
  const int64_t accesses = std::min<int64_t>(t.span_positions, t.positions) / t.width;
  int64_t least = std::numeric_limits<int64_t>::max();
  for (int shift = 5; shift >= (accesses < 16 ? 0 : 3); --shift) {
    for (int phases = 1; phases <= 32 && phases * t.slab_channels <= cuda::kThreads * cuda::kVector;
         phases *= 2) {
      const int64_t rounds = ceil_div(t.slab_channels * phases, cuda::kThreads >> shift);
      const int64_t cost =
          rounds * (ceil_div(accesses, 4 * (phases << shift)) + 1) * (shift == 3 ? 11 : 10);
      if (cost >= least) continue;
      least = cost;
      t.team_shift = shift;
      t.phases = phases;
      t.by_gap = Divisor((phases << shift) * t.width);
    }
  }
}

}  // namespace

void tile_for_cpu(GroupTiling& t) {
  constexpr int64_t kTile = 65536;
  // A tile that is read a second time at once should still be in the L2 cache.
  const bool plenty = t.samples * (t.channels_last ? 1 : t.groups) >= 16;
  const int64_t whole = plenty ? 4 * kTile : kTile / 2;
  const int slab = t.channels_last
                       ? even_slab(t, kCpuSlab, 16)
                       : slab_in_units(t, t.per_group, kTile / 4 / (t.positions + 1), kCpuSlab);
  cut_positions(t, slab, t.channels_last ? std::max<int64_t>(kTile, 64 * slab) : kTile, whole);
  count_tiles(t);
}

void tile_for_cuda(GroupTiling& t, const TensorEntry<kGroupNormOperands>& entry,
                   const TilingLimits& gpu) {
  t.width = width_for(t, entry);
  const bool may_cluster = gpu.has_clusters && t.width > 1 && entry.data[kOutput] != nullptr;
  if (!may_cluster || !cut_for_staging(t, entry, gpu)) {
    cut_for_blocks(t, entry);
    if (may_cluster) cut_for_clusters(t, entry);
  }
  count_tiles(t);
  form_teams(t);
  const int64_t bytes = entry.count * size_of(entry.dtype[kInput]);
  if (bytes == 0 || !is_prefetched(bytes, gpu) || (t.max_partials > 1 && t.staged == 0)) return;
  if (entry.data[kUpstream] == nullptr)
    t.prefetched = entry.count / (t.samples * t.tiles_per_sample());
  // Narrow slabs that are read twice are slower under dependent launch.
  t.launches_late = t.channels_last && t.staged == 0;
}

}  // namespace optimcore::detail
