// Multi-tensor apply and reductions on the CPU (backend/kernel.h).
#pragma once

#include <algorithm>

#include "backend/cpu/float_mode.h"
#include "backend/cpu/simd_loops.h"
#include "backend/cpu/threads.h"

namespace optimcore::detail::cpu {

/// Sums are taken chunk by chunk, so this size, and not the thread count, fixes their rounding.
inline constexpr std::uint32_t kChunkSize = 8192;

/// A run of entries.
struct EntryRange {
  std::uint32_t begin, end;
};

/// Calls `run(begin, end)` on runs of the entries' chunks, in the kernel's floating-point mode.
template <class K, class Run>
void for_chunks(const K& kernel, const Pass<K::kOperands>& pass, EntryRange entries, Split split,
                Run run) {
  const std::uint32_t first = pass.first_chunk[entries.begin];
  parallel_for(pass.first_chunk[entries.end] - first, split, [&](auto begin, auto end) {
    const FloatMode mode(kernel.flushes_subnormals());
    run(first + begin, first + end);
  });
}

template <class K>
void map(const K& kernel, const Pass<K::kOperands>& pass, EntryRange entries, Split split) {
  const auto loop = for_current_isa([](auto isa) { return &map_chunks<isa(), K>; });
  for_chunks(kernel, pass, entries, split,
             [&](auto begin, auto end) { loop(kernel, pass, begin, end); });
}

/// Combines `count` values that lie `stride` apart, in order.
template <class Reducer>
double reduce_array(const double* values, std::size_t count, std::size_t stride = 1) {
  double total = 0;
  for (std::size_t i = 0; i < count; ++i) total = Reducer::combine(total, values[i * stride]);
  return total;
}

template <class K>
void reduce(const K& kernel, const Pass<K::kOperands>& pass, const Sums& sums, EntryRange entries,
            Split split) {
  const auto loop = for_current_isa([](auto isa) { return &reduce_chunks<isa(), K>; });
  for_chunks(kernel, pass, entries, split,
             [&](auto begin, auto end) { loop(kernel, pass, begin, end, sums.per_chunk); });
  for (std::size_t entry = entries.begin; entry < entries.end; ++entry) {
    const std::size_t first = pass.first_chunk[entry];
    if (first == pass.first_chunk[entry + 1]) continue;
    for (int k = 0; k < K::kSums; ++k) {
      sums.per_entry[entry * K::kSums + k] = reduce_array<typename K::Reducer>(
          sums.per_chunk + first * K::kSums + k, pass.first_chunk[entry + 1] - first, K::kSums);
    }
  }
}

template <class K>
void reduce_units(const K& kernel, const UnitPass& pass, int threads) {
  const auto loop = for_current_isa([](auto isa) { return &reduce_tiles<isa(), K>; });
  const EntryRange all{0, pass.tiles.entry_count};
  for_chunks(kernel, pass.tiles, all, {threads, pass.tiles.elements},
             [&](auto begin, auto end) { loop(kernel, pass, begin, end); });
  for_chunks(kernel, pass.split, all, {threads, pass.split.elements}, [&](auto begin, auto end) {
    for (std::uint32_t chunk = begin; chunk < end; ++chunk) {
      const std::uint32_t entry = entry_of(pass.split, chunk);
      const Matrix& matrix = pass.matrices[entry];
      const std::int64_t first = std::int64_t{chunk - pass.split.first_chunk[entry]} * kSplitUnits;
      const auto finish = kernel.finisher(entry);
      for (auto unit = first; unit < std::min(first + kSplitUnits, matrix.units()); ++unit) {
        const double* partials = pass.partials_of(matrix, unit, K::kSums);
        std::array<double, K::kSums> totals{};
        for (int k = 0; k < K::kSums; ++k) {
          totals[k] = reduce_array<typename K::Reducer>(partials + k, matrix.segments, K::kSums);
        }
        finish(unit, totals);
      }
    }
  });
}

template <class Loop>
void index_loop(const Loop& loop, const Pass<kPair>& pass, int threads) {
  const Split split{threads, std::int64_t{pass.chunk_count} * kLoopChunk};
  parallel_for(pass.chunk_count, split, [&](auto begin, auto end) {
    const FloatMode mode(false);
    for (std::uint32_t chunk = begin; chunk < end; ++chunk) {
      const std::uint32_t entry = entry_of(pass, chunk);
      const std::int64_t first = std::int64_t{chunk - pass.first_chunk[entry]} * kLoopChunk;
      for (int i = 0; i < kLoopChunk; ++i) loop(entry, first + i);
    }
  });
}

/// `totals` may be null, which makes their combination zero.
template <class D>
void decide(const D& decision, const double* totals, std::uint32_t entry_count) {
  std::array<double, D::kSums> total{};
  for (int k = 0; k < D::kSums && totals != nullptr; ++k)
    total[k] = reduce_array<typename D::Reducer>(totals + k, entry_count, D::kSums);
  if constexpr (D::kSums == 1) {
    for (std::uint32_t entry = 0; entry < entry_count; ++entry) decision(total[0], entry);
    decision.report(total[0]);
  } else {
    decision.report(total);
  }
}

}  // namespace optimcore::detail::cpu
