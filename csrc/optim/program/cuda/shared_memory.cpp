#include "optim/program/cuda/shared_memory.h"

namespace optimcore::detail::cuda {

std::vector<program::Instruction> lowered(const program::Stage& stage) {
  std::vector<program::Instruction> code = stage.code;
  std::uint8_t to = program::kNowhere;
  for (program::Instruction& i : code) {
    std::swap(i.to, to);
    const std::array operands = {&i.x, &i.y, &i.z};
    for (int k = 0; k < program::operand_count(i.op); ++k) {
      std::uint16_t& operand = *operands[k];
      if (operand == program::kLast) continue;
      const auto scalar = std::ranges::find(stage.scalars, operand - program::kFirstScalar);
      operand =
          operand < program::kFirstScalar
              ? register_offset(operand) + 1
              : scalar_offset(stage.registers, static_cast<int>(scalar - stage.scalars.begin()));
    }
  }
  return code;
}

}  // namespace optimcore::detail::cuda
