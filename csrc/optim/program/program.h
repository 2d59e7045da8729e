// What a rule written in Python does to a tensor of one rank: a list of stages.
//
// A scalar stage computes numbers for each tensor, in double. Any other is a *pass* over one
// domain. Passes hand values on through *arrays* in scratch, and through the *totals* of whole
// reductions, which become scalars.
#pragma once

#include <vector>

#include "optim/program/instruction.h"
#include "optim/schema.h"

namespace optimcore::detail::program {

struct Stage {
  Domain domain;
  std::vector<Instruction> code;

  // `validate` finds the rest.
  int first_scalar = 0;
  int registers = 0;
  std::vector<std::uint16_t> scalars;  ///< Those that a pass uses.
  unsigned operands_read = 0;          ///< A bit for each `StepOperand`.
  bool is_tiled = false;               ///< It reduces along an axis.
  bool has_totals = false, has_arrays = false, is_final = false;

  bool operator==(const Stage&) const = default;
  bool orthogonalizes() const { return code[0].op == Op::orthogonalize; }
};

struct Program {
  std::vector<Stage> stages;
  std::vector<double> constants;
  /// Of all arrays. The first `kMostStatistics` are states, which may also be scalars.
  std::vector<Domain> arrays;
  /// Muon's options, for each `orthogonalize`.
  std::vector<Hyperparameters> iterations;
  /// Whether the rule has looked at a tensor's shape or its rank.
  bool knows_shape = false;

  // `validate` finds the rest.
  int scalars = 0, totals = 0;
  UsedSlots used = {};
  bool is_elementwise = true;
};

int operand_count(Op op);

/// The domain of a reduction's result.
Domain reduced(Op op, Domain domain);

/// Throws ValueError unless running the program on a tensor of this rank, with these states, reads
/// only what has been written, and reaches no memory but its own. It completes the program.
void validate(Program& program, const StateDeclaration& states, std::size_t rank);

}  // namespace optimcore::detail::program
