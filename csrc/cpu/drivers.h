// The CPU's drivers: what carries a kernel over a pass (kernels/kernel.h).
#pragma once

#include <algorithm>

#include "cpu/float_mode.h"
#include "cpu/leaves.h"
#include "cpu/threads.h"

namespace optimcore::detail::cpu {

/// Sums are taken chunk by chunk, so this size, and not the thread count, fixes their rounding.
inline constexpr std::uint32_t kChunkSize = 8192;

/// A run of items.
struct Items {
  std::uint32_t begin, end;
};

/// Calls `run(begin, end)` on runs of the items' chunks, in the kernel's floating-point mode.
template <class K, class Run>
void for_chunks(const Pass<K::kOperands>& pass, Items items, Split split, Run run) {
  const std::uint32_t first = pass.first_chunk[items.begin];
  parallel_for(pass.first_chunk[items.end] - first, split, [&](auto begin, auto end) {
    const FloatMode mode(K::kFlushSubnormals);
    run(first + begin, first + end);
  });
}

template <class K>
void map(const K& kernel, const Pass<K::kOperands>& pass, Items items, Split split) {
  const auto leaf = for_current_isa([](auto isa) { return &map_chunks<isa(), K>; });
  for_chunks<K>(pass, items, split, [&](auto begin, auto end) { leaf(kernel, pass, begin, end); });
}

/// Combines `count` values that lie `stride` apart, in order.
template <class Reducer>
double fold(const double* values, std::size_t count, std::size_t stride = 1) {
  double total = 0;
  for (std::size_t i = 0; i < count; ++i) total = Reducer::combine(total, values[i * stride]);
  return total;
}

template <class K>
void reduce(const K& kernel, const Pass<K::kOperands>& pass, const Sums& sums, Items items,
            Split split) {
  const auto leaf = for_current_isa([](auto isa) { return &reduce_chunks<isa(), K>; });
  for_chunks<K>(pass, items, split,
                [&](auto begin, auto end) { leaf(kernel, pass, begin, end, sums.per_chunk); });
  for (std::size_t item = items.begin; item < items.end; ++item) {
    const std::size_t first = pass.first_chunk[item];
    for (int k = 0; k < K::kSums; ++k) {
      sums.per_item[item * K::kSums + k] = fold<typename K::Reducer>(
          sums.per_chunk + first * K::kSums + k, pass.first_chunk[item + 1] - first, K::kSums);
    }
  }
}

template <class K>
void reduce_units(const K& kernel, const UnitPass& pass, int threads) {
  const auto leaf = for_current_isa([](auto isa) { return &reduce_tiles<isa(), K>; });
  const Items all{0, pass.tiles.item_count};
  for_chunks<K>(pass.tiles, all, {threads, pass.tiles.elements},
                [&](auto begin, auto end) { leaf(kernel, pass, begin, end); });
  for_chunks<K>(pass.split, all, {threads, pass.split.elements}, [&](auto begin, auto end) {
    for (std::uint32_t chunk = begin; chunk < end; ++chunk) {
      const std::uint32_t item = item_of(pass.split, chunk);
      const Matrix& matrix = pass.matrices[item];
      const std::int64_t first = std::int64_t{chunk - pass.split.first_chunk[item]} * kSplitUnits;
      const auto finish = kernel.finisher(item);
      for (auto unit = first; unit < std::min(first + kSplitUnits, matrix.units()); ++unit) {
        const double* partials = pass.partials_of(matrix, unit, K::kSums);
        std::array<double, K::kSums> totals{};
        for (int k = 0; k < K::kSums; ++k) {
          totals[k] = fold<typename K::Reducer>(partials + k, matrix.segments, K::kSums);
        }
        finish(unit, totals);
      }
    }
  });
}

/// `totals` may be null, which makes their combination zero.
template <class D>
void decide(const D& decision, const double* totals, std::uint32_t item_count) {
  const double total = totals != nullptr ? fold<typename D::Reducer>(totals, item_count) : 0;
  for (std::uint32_t item = 0; item < item_count; ++item) decision(total, item);
  decision.report(total);
}

}  // namespace optimcore::detail::cpu
