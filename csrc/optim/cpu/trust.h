// Both passes of a trust-ratio rule, in an order that has the second find its data in the cache.
// The order does not change the results.
#pragma once

#include "backend/cpu/drivers.h"
#include "optim/trust_kernels.h"

namespace optimcore::detail::cpu {

/// Each thread's share of a cache block: a weight and its two moments then take 1.5 MB of its
/// cache.
inline constexpr std::int64_t kCacheBlockPerThread = 131072;

/// All threads wait for the slowest after each pass, so they take little at a time.
inline constexpr std::int64_t kShortRun = 32768;

/// The size up to which one thread takes a tensor through both passes, and so waits for nobody.
/// There must be several times as much work for the others.
inline std::int64_t largest_unshared(std::int64_t elements, int threads) {
  const std::int64_t share = elements / threads;
  return share < kCacheBlockPerThread ? -1 : std::min(share / 3, 4 * kCacheBlockPerThread);
}

/// `shared` is the step's pass without those tensors. All threads take it, a cache block at a time.
template <class Rule, class Policy>
void step_cache_blocked(const TrustStep<Rule, Policy>& step,
                        const Pass<kStepOperands<Rule>>& shared, int threads) {
  const auto take = [&](const Pass<kStepOperands<Rule>>& pass, EntryRange entries, Split split) {
    reduce(step.advance, pass, step.sums, entries, split);
    for (std::uint32_t entry = entries.begin; entry < entries.end; ++entry)
      step.trust_ratio(0, entry);
    split.backwards = true;
    map(step.finish, pass, entries, split);
  };
  const auto is_shared = [&](std::uint32_t entry) {
    return shared.first_chunk[entry + 1] > shared.first_chunk[entry];
  };

  if (shared.chunk_count < step.pass.chunk_count) {
    const Split split{threads, shared.elements, false, kShortRun};
    parallel_for(shared.entry_count, split, [&](std::uint32_t begin, std::uint32_t end) {
      const FloatMode mode;
      for (std::uint32_t entry = begin; entry < end; ++entry) {
        if (!is_shared(entry)) take(step.pass, {entry, entry + 1}, {1, 0});
      }
    });
  }
  for (std::uint32_t begin = 0, end = 0; begin < shared.entry_count; begin = end) {
    std::int64_t elements = 0;
    for (; end < shared.entry_count && elements < threads * kCacheBlockPerThread; ++end)
      elements += is_shared(end) ? shared.entries[end].count : 0;
    take(shared, {begin, end}, {threads, elements, false, kShortRun});
  }
}

}  // namespace optimcore::detail::cpu
