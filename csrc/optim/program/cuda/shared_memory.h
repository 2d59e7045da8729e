// A warp's shared memory on CUDA, and code whose operands are places in it.
//
// A register has the first halves of all threads' lanes, and then the second, so that a warp's
// accesses meet no bank twice. After the program's registers come the scalars that a pass uses.
// Each fills one thread's place in such a register, and all threads read that place. So fetching an
// operand needs no branch.
#pragma once

#include "optim/program/program.h"

namespace optimcore::detail::cuda {

/// Before the registers: each thread's two tallies, and then the operands to prefetch.
inline constexpr int kTallyBytes = 2 * 32 * sizeof(double), kPrefetchTableBytes = 256;
inline constexpr int kHalfLaneBytes = 16;

/// Register -1 is the machine's own.
constexpr int register_offset(int number) {
  return kTallyBytes + kPrefetchTableBytes + (1 + number) * program::kRegisterBytes;
}

constexpr int scalar_offset(int registers, int k) {
  return register_offset(registers + k / program::kScalarsInRegister) +
         k % program::kScalarsInRegister * kHalfLaneBytes;
}

/// An operand becomes its offset, plus 1 for a register, in which each thread has its own place.
/// Each `to` moves on to the next instruction.
std::vector<program::Instruction> lowered(const program::Stage& stage);

}  // namespace optimcore::detail::cuda
