// Multi-tensor apply: the bodies of `map_chunks` and `reduce_chunks`, and macros that instantiate
// them.
#pragma once

#include "backend/cpu/access.h"
#include "backend/cpu/accumulator.h"
#include "backend/cpu/simd_loops.h"

namespace optimcore::detail::cpu {

template <Isa kIsa, class K>
__attribute__((flatten)) void map_chunks(const K& kernel, const Pass<K::kOperands>& pass,
                                         std::uint32_t begin, std::uint32_t end) {
  for (std::uint32_t chunk = begin, entry = entry_of(pass, begin); chunk < end; ++chunk) {
    while (chunk == pass.first_chunk[entry + 1]) ++entry;
    const bool idle = kernel.idle(entry);
    if constexpr (K::kTallies) {
      std::array<OPTIMCORE_ISA::Accumulator<SumSquares, 2>, 2> sums;
      const OPTIMCORE_ISA::Tally tally{pass.tallies[0] != nullptr ? &sums : nullptr};
      if (!idle) OPTIMCORE_ISA::for_each_vector(kernel, pass, chunk_in(pass, entry, chunk), tally);
      for (int k = 0; k < 2 && tally.is_on(); ++k)
        pass.tallies[k][chunk] = idle ? kIdleTally : sums[k].total();
    } else if (!idle) {
      OPTIMCORE_ISA::for_each_vector(kernel, pass, chunk_in(pass, entry, chunk));
    }
  }
}

template <Isa kIsa, class K>
__attribute__((flatten)) void reduce_chunks(const K& kernel, const Pass<K::kOperands>& pass,
                                            std::uint32_t begin, std::uint32_t end,
                                            double* per_chunk) {
  for (std::uint32_t chunk = begin, entry = entry_of(pass, begin); chunk < end; ++chunk) {
    while (chunk == pass.first_chunk[entry + 1]) ++entry;
    std::array<OPTIMCORE_ISA::Accumulator<typename K::Reducer>, K::kSums> sums;
    if (!kernel.idle(entry))
      OPTIMCORE_ISA::for_each_vector(kernel, pass, chunk_in(pass, entry, chunk), sums);
#pragma GCC unroll 4
    for (int k = 0; k < K::kSums; ++k) {
      per_chunk[std::size_t{chunk} * K::kSums + k] = sums[k].total();
    }
  }
}

#define OPTIMCORE_MAP(...)                      \
  template void map_chunks<Isa::OPTIMCORE_ISA>( \
      const __VA_ARGS__&, const Pass<__VA_ARGS__::kOperands>&, uint32_t, uint32_t);
#define OPTIMCORE_REDUCE(...)                      \
  template void reduce_chunks<Isa::OPTIMCORE_ISA>( \
      const __VA_ARGS__&, const Pass<__VA_ARGS__::kOperands>&, uint32_t, uint32_t, double*);

}  // namespace optimcore::detail::cpu
