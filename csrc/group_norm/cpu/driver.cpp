#include "group_norm/cpu/driver.h"

#include <algorithm>

#include "backend/cpu/float_mode.h"
#include "backend/cpu/threads.h"

namespace optimcore::detail::cpu {
namespace {

/// Each thread's share of the samples that are measured and then written while still in cache.
constexpr std::int64_t kCachedElementsPerThread = 262144;

void sum_channels(const GroupNormBackward& pass, int threads) {
  constexpr int kRun = 32;
  const int channels = pass.tiling.channels;
  const std::int64_t rows = pass.tiling.samples * pass.tiling.spans;
  parallel_for((channels + kRun - 1) / kRun, {threads, rows * channels}, [&](int begin, int end) {
    const FloatMode mode;
    for (int first = begin * kRun; first < end * kRun; first += kRun) {
      const int count = std::min(kRun, channels - first);
      std::array<TwoSums, kRun> totals{};
      for (std::int64_t row = 0; row < rows; ++row) {
        for (int i = 0; i < count; ++i)
          totals[i].add(pass.channel_sums[row * channels + first + i]);
      }
      for (int i = 0; i < count; ++i) pass.report_channel(first + i, totals[i]);
    }
  });
}

}  // namespace

template <class Direction>
void group_norm(Direction pass, int threads) {
  const GroupTiling& tiling = pass.tiling;
  const auto loop = for_current_isa([](auto isa) { return &visit_tiles<isa(), Direction>; });
  const auto visit_samples = [&](std::int64_t first, std::int64_t count, Visit visit) {
    const auto offset = static_cast<std::uint32_t>(first * tiling.tiles_per_sample());
    const Split split{threads, 2 * count * tiling.sample_size, !visit.measures};
    parallel_for(count * tiling.tiles_per_sample(), split, [&](auto begin, auto end) {
      const FloatMode mode;
      loop(pass, visit, offset + begin, offset + end);
    });
  };

  const bool writes = pass.entry.data[kOutput] != nullptr || !Direction::kBackward;
  if (tiling.max_partials == 1 || !writes) {
    visit_samples(0, tiling.samples, {true, writes});
  } else {
    const std::int64_t batch = 1 + threads * kCachedElementsPerThread / (tiling.sample_size + 1);
    for (std::int64_t first = 0; first < tiling.samples; first += batch) {
      const std::int64_t count = std::min(batch, tiling.samples - first);
      visit_samples(first, count, {true, false});
      pass.reduced = false;
      for (std::int64_t sample = first; sample < first + count; ++sample) {
        for (int group = 0; group < tiling.groups; ++group)
          *pass.partials_of(sample, group) = pass.total_of(sample, group);
      }
      pass.reduced = true;
      visit_samples(first, count, {false, true});
    }
  }
  if constexpr (Direction::kBackward) {
    if (pass.channel_sums != nullptr) sum_channels(pass, threads);
  }
}

template void group_norm(GroupNormForward, int);
template void group_norm(GroupNormBackward, int);

}  // namespace optimcore::detail::cpu
