// The loops over a run of chunks. They are compiled once for each instruction set.
#pragma once

#include "cpu/isa.h"
#include "kernels/work.h"

namespace optimcore::detail::cpu {

template <Isa kIsa, class K>
void map_chunks(const K& kernel, const Pass<K::kOperands>& pass, std::uint32_t begin,
                std::uint32_t end);

template <Isa kIsa, class K>
void reduce_chunks(const K& kernel, const Pass<K::kOperands>& pass, std::uint32_t begin,
                   std::uint32_t end, double* per_chunk);

}  // namespace optimcore::detail::cpu
