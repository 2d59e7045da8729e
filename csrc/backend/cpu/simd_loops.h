// The loops over a run of chunks. Files named *_simd.cpp instantiate them, and are compiled once
// for each instruction set.
#pragma once

#include "backend/cpu/isa.h"
#include "backend/matrix.h"

namespace optimcore::detail::cpu {

template <Isa kIsa, class K>
void map_chunks(const K& kernel, const Pass<K::kOperands>& pass, std::uint32_t begin,
                std::uint32_t end);

template <Isa kIsa, class K>
void reduce_chunks(const K& kernel, const Pass<K::kOperands>& pass, std::uint32_t begin,
                   std::uint32_t end, double* per_chunk);

template <Isa kIsa, class K>
void reduce_tiles(const K& kernel, const UnitPass& pass, std::uint32_t begin, std::uint32_t end);

}  // namespace optimcore::detail::cpu
