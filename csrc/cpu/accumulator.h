// A running reduction in double lanes.
#pragma once

#include "cpu/lanes.h"

namespace optimcore::detail::cpu::OPTIMCORE_ISA {

template <class Reducer>
class Accumulator {
 public:
  /// Four totals take turns, so that an addition need not wait for the one before.
  OPTIMCORE_KERNEL void add(Doubles x) {
    const Doubles next = Reducer::absorb(a_, x);
    a_ = b_;
    b_ = c_;
    c_ = d_;
    d_ = next;
  }

  OPTIMCORE_KERNEL void add(Floats x) {
    add(widen<0>(x));
    add(widen<1>(x));
  }

  OPTIMCORE_KERNEL double total() const {
    const Doubles all = Reducer::combine(Reducer::combine(a_, b_), Reducer::combine(c_, d_));
    double result = all.v[0];
    for (int lane = 1; lane < Doubles::kCount; ++lane) {
      result = Reducer::combine(result, all.v[lane]);
    }
    return result;
  }

 private:
  Doubles a_ = 0.0, b_ = 0.0, c_ = 0.0, d_ = 0.0;
};

}  // namespace optimcore::detail::cpu::OPTIMCORE_ISA
