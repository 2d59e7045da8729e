// The CPU's drivers: what carries a kernel over a pass (kernels/kernel.h).
#pragma once

#include "cpu/float_mode.h"
#include "cpu/leaves.h"
#include "cpu/threads.h"

namespace optimcore::detail::cpu {

/// Sums are taken chunk by chunk, so this size, and not the thread count, fixes their rounding.
inline constexpr std::uint32_t kChunkSize = 8192;

template <class K>
void map(const K& kernel, const Pass<K::kOperands>& pass, Split split) {
  const auto leaf = for_current_isa([](auto isa) { return &map_chunks<isa(), K>; });
  parallel_for(pass.chunk_count, split, [&](std::uint32_t begin, std::uint32_t end) {
    const FloatMode mode(K::kFlushSubnormals);
    leaf(kernel, pass, begin, end);
  });
}

/// Combines `count` values that lie `stride` apart, in order.
template <class Reducer>
double fold(const double* values, std::size_t count, std::size_t stride = 1) {
  double total = 0;
  for (std::size_t i = 0; i < count; ++i) total = Reducer::combine(total, values[i * stride]);
  return total;
}

/// Turns the sums of an item's chunks into the item's.
template <class K>
void fold_item(const Pass<K::kOperands>& pass, const Sums& sums, std::size_t item) {
  const std::size_t first = pass.first_chunk[item];
  for (int k = 0; k < K::kSums; ++k) {
    sums.per_item[item * K::kSums + k] = fold<typename K::Reducer>(
        sums.per_chunk + first * K::kSums + k, pass.first_chunk[item + 1] - first, K::kSums);
  }
}

template <class K>
void reduce(const K& kernel, const Pass<K::kOperands>& pass, const Sums& sums, Split split) {
  const auto leaf = for_current_isa([](auto isa) { return &reduce_chunks<isa(), K>; });
  parallel_for(pass.chunk_count, split, [&](std::uint32_t begin, std::uint32_t end) {
    const FloatMode mode(K::kFlushSubnormals);
    leaf(kernel, pass, begin, end, sums.per_chunk);
  });
  for (std::size_t item = 0; item < pass.item_count; ++item) fold_item<K>(pass, sums, item);
}

/// `totals` may be null, which makes their combination zero.
template <class D>
void decide(const D& decision, const double* totals, std::uint32_t item_count) {
  const double total = totals != nullptr ? fold<typename D::Reducer>(totals, item_count) : 0;
  for (std::uint32_t item = 0; item < item_count; ++item) decision(total, item);
  decision.report(total);
}

}  // namespace optimcore::detail::cpu
