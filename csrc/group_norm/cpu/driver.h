// Group norm on the CPU.
#pragma once

#include "backend/cpu/isa.h"
#include "group_norm/kernels.h"

namespace optimcore::detail::cpu {

/// `Direction` is GroupNormForward or GroupNormBackward.
template <class Direction>
void group_norm(Direction pass, int threads);

/// The inner loop, compiled once for each instruction set.
template <Isa kIsa, class Direction>
void visit_tiles(const Direction& pass, Visit visit, std::uint32_t begin, std::uint32_t end);

}  // namespace optimcore::detail::cpu
