// What each arithmetic instruction computes, for scalars and for both backends' lanes.
//
// A machine has `apply<kOperands>(i, formula)`, which calls the formula on the instruction's
// operands, and `elementary(i)` for the functions that need a library of their own.
#pragma once

#include "backend/scalars.h"
#include "optim/program/instruction.h"

namespace optimcore::detail::program {

/// The smaller value, or NaN if either is.
template <class V>
OPTIMCORE_DEVICE_INLINE V minimum(V a, V b) {
  return select(a != a, a, select(a < b, a, b));  // NOLINT(misc-redundant-expression)
}

/// Calls `otherwise()` for an instruction that is not arithmetic.
template <class Machine, class Otherwise>
OPTIMCORE_DEVICE_INLINE void calculate(Machine& m, const Instruction& i, Otherwise otherwise) {
  using V = typename Machine::V;
#define OPTIMCORE_CASE(op, operands, formula)                                             \
  case Op::op:                                                                            \
    return m.template apply<operands>(i,                                                  \
                                      [](V x, [[maybe_unused]] V y, [[maybe_unused]] V z) \
                                          OPTIMCORE_INLINED -> V { return formula; });
  switch (i.op) {
    OPTIMCORE_CASE(copy, 1, x)
    OPTIMCORE_CASE(abs, 1, abs(x))
    OPTIMCORE_CASE(sign, 1, select(x > V(0), V(1), select(x < V(0), V(-1), x)))
    OPTIMCORE_CASE(sqrt, 1, sqrt(x))
    OPTIMCORE_CASE(rsqrt, 1, reciprocal_root(x))
    OPTIMCORE_CASE(add, 2, x + y)
    OPTIMCORE_CASE(subtract, 2, x - y)
    OPTIMCORE_CASE(subtract_from, 2, y - x)
    OPTIMCORE_CASE(multiply, 2, x * y)
    OPTIMCORE_CASE(divide, 2, x / y)
    OPTIMCORE_CASE(divide_into, 2, y / x)
    OPTIMCORE_CASE(minimum, 2, minimum(x, y))
    OPTIMCORE_CASE(maximum, 2, maximum(x, y))
    OPTIMCORE_CASE(less, 2, select(x < y, V(1), V(0)))
    OPTIMCORE_CASE(greater, 2, select(x > y, V(1), V(0)))
    OPTIMCORE_CASE(less_equal, 2, select(x <= y, V(1), V(0)))
    OPTIMCORE_CASE(greater_equal, 2, select(y <= x, V(1), V(0)))
    OPTIMCORE_CASE(equal, 2, select(x == y, V(1), V(0)))
    OPTIMCORE_CASE(not_equal, 2, select(x != y, V(1), V(0)))
    OPTIMCORE_CASE(multiply_add, 3, multiply_add(x, y, z))
    OPTIMCORE_CASE(add_product, 3, multiply_add(y, z, x))
    OPTIMCORE_CASE(where, 3, select(x != V(0), y, z))
    case Op::exp:
    case Op::log:
    case Op::tanh:
    case Op::floor:
    case Op::atan2:
    case Op::power: return m.elementary(i);
    default: return otherwise();
  }
#undef OPTIMCORE_CASE
}

constexpr bool is_binary_elementary(Op op) { return op == Op::atan2 || op == Op::power; }

/// Those functions on plain numbers.
template <class T>
OPTIMCORE_DEVICE_INLINE T elementary_function(Op op, T x, T y) {
  switch (op) {
    case Op::exp: return std::exp(x);
    case Op::log: return std::log(x);
    case Op::tanh: return std::tanh(x);
    case Op::floor: return std::floor(x);
    case Op::atan2: return std::atan2(x, y);
    default: return std::pow(x, y);
  }
}

}  // namespace optimcore::detail::program
