// Both passes of a trust-ratio rule, a batch of tensors at a time, so that the second finds its
// data in the cache.
#pragma once

#include "cpu/drivers.h"
#include "kernels/trust.h"

namespace optimcore::detail::cpu {

/// Each thread's share of a batch: a weight and its two moments then take 768 KB of its L2.
inline constexpr std::int64_t kBatchElementsPerThread = 65536;

template <class Rule, class Keeping>
void step_in_batches(const TrustStep<Rule, Keeping>& step, int threads) {
  const auto& pass = step.pass;
  for (std::uint32_t begin = 0, end = 0; begin < pass.item_count; begin = end) {
    std::int64_t elements = 0;
    while (end < pass.item_count && elements < threads * kBatchElementsPerThread) {
      elements += pass.items[end++].count;
    }
    reduce(step.advance, pass, step.sums, {begin, end}, {threads, elements});
    for (std::uint32_t item = begin; item < end; ++item) step.settle(0, item);
    map(step.finish, pass, {begin, end}, {threads, elements, true});
  }
}

}  // namespace optimcore::detail::cpu
