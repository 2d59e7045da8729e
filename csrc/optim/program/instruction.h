// The instructions that a rule written in Python is compiled to (optimcore/rules/_compiler.py).
#pragma once

#include <cstdint>

namespace optimcore::detail::program {

// clang-format off
/// Arithmetic on the operands x, y and z. A comparison gives 0 or 1.
#define OPTIMCORE_ARITHMETIC_OPS(X)                                                               \
  X(copy, 1) X(abs, 1) X(sign, 1) X(sqrt, 1) X(rsqrt, 1) X(exp, 1) X(log, 1) X(tanh, 1)           \
  X(floor, 1) X(add, 2) X(subtract, 2) X(subtract_from, 2) X(multiply, 2) X(divide, 2)            \
  X(divide_into, 2) X(minimum, 2) X(maximum, 2) X(less, 2) X(less_equal, 2) X(greater, 2)         \
  X(greater_equal, 2) X(equal, 2) X(not_equal, 2) X(atan2, 2) X(power, 2)                         \
  X(multiply_add, 3) X(add_product, 3) X(where, 3)

/// The others, whose y is a plain number: that of a moment, an array, a total and so on. Those that
/// have an operand leave it as their result. A reduction keeps its running value in register z.
#define OPTIMCORE_ACCESS_OPS(X)                                                                   \
  X(weight, 0) X(gradient, 0) X(load_moment, 0) X(store_moment, 1) X(finish, 1)                   \
  X(load, 0) X(load_by_row, 0) X(load_by_column, 0) X(load_by_matrix, 0) X(store, 1)              \
  X(sum, 1) X(sum_squares, 1) X(max, 1) X(row_sum, 1) X(row_max, 1) X(column_sum, 1)              \
  X(column_max, 1) X(constant, 0) X(option, 0) X(lr, 0) X(count, 0) X(length, 0) X(total, 0)      \
  X(orthogonalize, 0)
// clang-format on

#define OPTIMCORE_OPS(X) OPTIMCORE_ARITHMETIC_OPS(X) OPTIMCORE_ACCESS_OPS(X)

enum class Op : std::uint8_t {
#define OPTIMCORE_ENUMERATOR(name, operands) name,
  OPTIMCORE_OPS(OPTIMCORE_ENUMERATOR)
#undef OPTIMCORE_ENUMERATOR
};

constexpr bool is_arithmetic(Op op) { return op <= Op::where; }
constexpr bool is_reduction(Op op) { return op >= Op::sum && op <= Op::column_max; }
constexpr bool is_along_axis(Op op) { return op >= Op::row_sum && op <= Op::column_max; }
constexpr bool is_along_rows(Op op) { return op == Op::row_sum || op == Op::row_max; }
constexpr bool is_max(Op op) { return op == Op::max || op == Op::row_max || op == Op::column_max; }

/// What a value has one number for. A weight is a stack of matrices over its last two axes.
enum class Domain : std::uint8_t { scalar, matrices, rows, columns, elements };
inline constexpr int kDomains = 5;

// An operand is a register, one of the tensor's scalars, or (only as x) the last result.
inline constexpr int kMostRegisters = 62, kRegisterBytes = 1024;
/// So many of the scalars that a pass uses count as one of its registers.
inline constexpr int kScalarsInRegister = 32;
inline constexpr int kFirstScalar = 64;
inline constexpr int kLast = 0xFFFF;
/// For `to`: the result is only kept until the next instruction.
inline constexpr int kNowhere = 0xFF;

/// Of one pass. On CUDA its code is a kernel's argument.
inline constexpr int kMostInstructions = 480;
inline constexpr int kMostReductions = 24;
inline constexpr int kMostScalars = 2048;
inline constexpr int kMostArrays = 128;

/// States of the weight's shape, and those of any other. The latter are a program's first arrays.
inline constexpr int kMostMoments = 6, kMostStatistics = 8;
inline constexpr int kMostOptions = 20, kMostNumbersInOption = 4;

struct alignas(8) Instruction {
  Op op;
  std::uint8_t to;  ///< The register for the result. Scalars are numbered in their order instead.
  std::uint16_t x, y, z;

  bool operator==(const Instruction&) const = default;
};

}  // namespace optimcore::detail::program
