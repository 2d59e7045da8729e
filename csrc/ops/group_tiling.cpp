#include "ops/group_tiling.h"

#include <algorithm>
#include <numeric>

#include "cuda/tuning.h"
#include "ops/layout.h"

namespace optimcore::detail {
namespace {

using std::int64_t;

/// Even slabs of at most `most` channels, each a multiple of `multiple`.
int even_slab(const GroupTiling& t, int most, int multiple) {
  return parts(parts(t.channels, parts(t.channels, most)), multiple) * multiple;
}

/// A slab of about `wanted` channels in whole `units`, or an even one if a unit is over `most`.
int slab_in_units(const GroupTiling& t, int64_t unit, int64_t wanted, int most) {
  if (unit > most) return even_slab(t, most, 16);
  return std::clamp<int64_t>(parts(wanted, unit), 1, most / unit) * unit;
}

/// Spans that give tiles of about `elements`, or one if that gives at most `whole`.
void cut_positions(GroupTiling& t, int slab, int64_t elements, int64_t whole) {
  t.slab_channels = std::min(slab, t.channels);
  const int64_t size = t.slab_channels * t.positions;
  const int64_t spans = size <= whole ? 1 : std::max<int64_t>(size / elements, 2);
  const int multiple = t.channels_last ? 1 : 64;
  t.span_positions = std::max<int64_t>(parts(parts(t.positions, spans), multiple), 1) * multiple;
}

void tile_for_cpu(GroupTiling& t) {
  constexpr int64_t kTile = 65536;
  // A tile that is read a second time at once should still be in the L2 cache.
  const bool plenty = t.samples * (t.channels_last ? 1 : t.groups) >= 16;
  const int64_t whole = plenty ? 4 * kTile : kTile / 2;
  const int slab = t.channels_last
                       ? even_slab(t, kCpuSlab, 16)
                       : slab_in_units(t, t.per_group, kTile / 4 / (t.positions + 1), kCpuSlab);
  cut_positions(t, slab, t.channels_last ? std::max<int64_t>(kTile, 64 * slab) : kTile, whole);
}

void tile_for_cuda(GroupTiling& t, const Item<kGroupNormOperands>& item) {
  const int bytes = size_of(item.dtype[kInput]);
  t.vectors =
      item.dense && bytes < 8 && (t.channels_last ? t.channels : t.positions) % cuda::kVector == 0;
  const int width = t.vectors ? cuda::kVector : 1;
  // A small input is spread over one wave of blocks on a large GPU.
  const int64_t elements = std::clamp<int64_t>(item.count / 512, 4096, 65536);
  const int64_t whole = std::max<int64_t>(elements * 13 / 10, 12288);

  if (t.channels_last) {
    // A slab of whole groups saves a launch, but a narrow one wastes much of each access.
    const int unit = std::lcm(t.per_group, width);
    int slab = slab_in_units(
        t, unit, std::max<int64_t>(64 / bytes, elements / 2 / (t.positions + 1)), kCudaSlab);
    if (slab * t.positions > whole) {
      const bool small = item.count <= 8 << 20;
      slab = small ? slab_in_units(t, unit, 128 / bytes, kCudaSlab) : even_slab(t, kCudaSlab, 16);
    }
    cut_positions(t, slab, elements, whole);
    t.phases = cuda::kThreads / (t.slab_channels / width);
    return;
  }
  cut_positions(t, slab_in_units(t, t.per_group, elements / 3 / (t.positions + 1), kCudaSlab),
                elements, whole);
  // Teams and phases that leave few threads idle, with several accesses for each thread to make.
  const int64_t accesses = std::min<int64_t>(t.span_positions, t.positions) / width;
  int64_t least = std::numeric_limits<int64_t>::max();
  for (int shift = 5; shift >= (accesses < 16 ? 0 : 3); --shift) {
    for (int phases = 1; phases <= 32 && phases * t.slab_channels <= cuda::kThreads * cuda::kVector;
         phases *= 2) {
      const int64_t rounds = parts(t.slab_channels * phases, cuda::kThreads >> shift);
      const int64_t cost =
          rounds * (parts(accesses, 4 * (phases << shift)) + 1) * (shift == 3 ? 11 : 10);
      if (cost >= least) continue;
      least = cost;
      t.team_shift = shift;
      t.phases = phases;
    }
  }
}

}  // namespace

void choose_tiles(GroupTiling& t, const Item<kGroupNormOperands>& item, bool on_cuda) {
  if (on_cuda) {
    tile_for_cuda(t, item);
  } else {
    tile_for_cpu(t);
  }
  t.slabs = parts(t.channels, t.slab_channels);
  t.spans = std::max<int64_t>(parts(t.positions, t.span_positions), 1);
  const int64_t bytes =
      item.count * size_of(item.dtype[kInput]) * (item.data[kUpstream] != nullptr ? 2 : 1);
  if (bytes > 0 && bytes <= 24 << 20)
    t.prefetched = item.count / (t.samples * t.tiles_per_sample());
  const bool whole_groups = t.slab_channels % t.per_group == 0;
  t.slots = t.spans * (whole_groups ? 1 : parts(t.per_group - 1, t.slab_channels) + 1);
}

}  // namespace optimcore::detail
