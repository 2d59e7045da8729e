// Ways to reduce numbers. `absorb` takes a value into a total, which starts from zero, and
// `combine` joins two totals. All work in double, where no square of a float32 leaves the range.
#pragma once

#include "kernels/scalars.h"

namespace optimcore::detail {

struct Unchanged {
  template <class D>
  OPTIMCORE_KERNEL D operator()(D x) const {
    return x;
  }
};

struct Sum {
  static constexpr auto kCombine = Totals::Combine::sum;

  template <class D>
  static OPTIMCORE_KERNEL D absorb(D total, D x) {
    return total + x;
  }
  template <class D>
  static OPTIMCORE_KERNEL D combine(D a, D b) {
    return a + b;
  }
};

struct Squares : Sum {
  template <class D>
  static OPTIMCORE_KERNEL D absorb(D total, D x) {
    return multiply_add(x, x, total);
  }
};

struct Magnitudes : Sum {
  template <class D>
  static OPTIMCORE_KERNEL D absorb(D total, D x) {
    return total + abs(x);
  }
};

struct Peak {
  static constexpr auto kCombine = Totals::Combine::max;

  template <class D>
  static OPTIMCORE_KERNEL D absorb(D total, D x) {
    return combine(total, abs(x));
  }
  /// The bits of magnitudes are in the same order as their values, with NaN above all.
  template <class D>
  static OPTIMCORE_KERNEL D combine(D a, D b) {
    return select(as_bits(a) > as_bits(b), a, b);
  }
};

}  // namespace optimcore::detail
