// Both passes of a trust-ratio rule, in an order that has the second find its data in the cache.
// The order does not change the results.
#pragma once

#include "cpu/drivers.h"
#include "kernels/trust.h"

namespace optimcore::detail::cpu {

/// Each thread's share of a batch: a weight and its two moments then take 1.5 MB of its cache.
inline constexpr std::int64_t kBatchElementsPerThread = 131072;

/// All threads wait for the slowest after each pass, so they take little at a time.
inline constexpr std::int64_t kShortRun = 32768;

/// The size up to which one thread takes a tensor through both passes, and so waits for nobody.
/// There must be several times as much work for the others.
inline std::int64_t largest_unshared(std::int64_t elements, int threads) {
  const std::int64_t share = elements / threads;
  return share < kBatchElementsPerThread ? -1 : std::min(share / 3, 4 * kBatchElementsPerThread);
}

/// `shared` is the step's pass without those tensors. All threads take it, a batch at a time.
template <class Rule, class Keeping>
void step_in_batches(const TrustStep<Rule, Keeping>& step, const Pass<kStepOperands>& shared,
                     int threads) {
  const auto take = [&](const Pass<kStepOperands>& pass, Items items, Split split) {
    reduce(step.advance, pass, step.sums, items, split);
    for (std::uint32_t item = items.begin; item < items.end; ++item) step.settle(0, item);
    split.backwards = true;
    map(step.finish, pass, items, split);
  };
  const auto is_shared = [&](std::uint32_t item) {
    return shared.first_chunk[item + 1] > shared.first_chunk[item];
  };

  if (shared.chunk_count < step.pass.chunk_count) {
    const Split split{threads, shared.elements, false, kShortRun};
    parallel_for(shared.item_count, split, [&](std::uint32_t begin, std::uint32_t end) {
      const FloatMode mode;
      for (std::uint32_t item = begin; item < end; ++item) {
        if (!is_shared(item)) take(step.pass, {item, item + 1}, {1, 0});
      }
    });
  }
  for (std::uint32_t begin = 0, end = 0; begin < shared.item_count; begin = end) {
    std::int64_t elements = 0;
    for (; end < shared.item_count && elements < threads * kBatchElementsPerThread; ++end)
      elements += is_shared(end) ? shared.items[end].count : 0;
    take(shared, {begin, end}, {threads, elements, false, kShortRun});
  }
}

}  // namespace optimcore::detail::cpu
