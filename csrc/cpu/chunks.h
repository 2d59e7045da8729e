// The bodies of `map_chunks` and `reduce_chunks`, and macros that instantiate them.
#pragma once

#include "cpu/access.h"
#include "cpu/accumulator.h"
#include "cpu/leaves.h"
#include "kernels/list.h"

namespace optimcore::detail::cpu {

template <Isa kIsa, class K>
__attribute__((flatten)) void map_chunks(const K& kernel, const Pass<K::kOperands>& pass,
                                         std::uint32_t begin, std::uint32_t end) {
  for (std::uint32_t chunk = begin, item = item_of(pass, begin); chunk < end; ++chunk) {
    while (chunk == pass.first_chunk[item + 1]) ++item;
    if (!kernel.idle(item)) OPTIMCORE_ISA::sweep(kernel, pass, chunk_in(pass, item, chunk));
  }
}

template <Isa kIsa, class K>
__attribute__((flatten)) void reduce_chunks(const K& kernel, const Pass<K::kOperands>& pass,
                                            std::uint32_t begin, std::uint32_t end,
                                            double* per_chunk) {
  for (std::uint32_t chunk = begin, item = item_of(pass, begin); chunk < end; ++chunk) {
    while (chunk == pass.first_chunk[item + 1]) ++item;
    std::array<OPTIMCORE_ISA::Accumulator<typename K::Reducer>, K::kSums> sums;
    if (!kernel.idle(item)) OPTIMCORE_ISA::sweep(kernel, pass, chunk_in(pass, item, chunk), sums);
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
