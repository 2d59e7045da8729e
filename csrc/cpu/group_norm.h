// Group norm on the CPU.
#pragma once

#include "cpu/isa.h"
#include "kernels/group_norm.h"

namespace optimcore::detail::cpu {

/// `Direction` is GroupNormForward or GroupNormBackward.
template <class Direction>
void group_norm(Direction pass, int threads);

/// The leaf loop, compiled once for each instruction set.
template <Isa kIsa, class Direction>
void visit_tiles(const Direction& pass, Visit visit, std::uint32_t begin, std::uint32_t end);

}  // namespace optimcore::detail::cpu
