// Ways to reduce numbers. `absorb` takes a value into a total, which starts from zero, and
// `combine` joins two totals. Totals are doubles, whose range holds the square of any float32.
#pragma once

#include "backend/scalars.h"
#include "optimcore/context.h"

namespace optimcore::detail {

struct Unchanged {
  template <class D>
  OPTIMCORE_DEVICE_INLINE D operator()(D x) const {
    return x;
  }
};

struct Sum {
  static constexpr auto kCombine = Totals::Combine::sum;

  template <class D>
  static OPTIMCORE_DEVICE_INLINE D absorb(D total, D x) {
    return total + x;
  }
  template <class D>
  static OPTIMCORE_DEVICE_INLINE D combine(D a, D b) {
    return a + b;
  }
};

struct SumSquares : Sum {
  template <class D>
  static OPTIMCORE_DEVICE_INLINE D absorb(D total, D x) {
    return multiply_add(x, x, total);
  }
};

struct SumAbs : Sum {
  template <class D>
  static OPTIMCORE_DEVICE_INLINE D absorb(D total, D x) {
    return total + abs(x);
  }
};

struct MaxAbs {
  static constexpr auto kCombine = Totals::Combine::max;

  template <class D>
  static OPTIMCORE_DEVICE_INLINE D absorb(D total, D x) {
    return combine(total, abs(x));
  }
  /// The bits of magnitudes are in the same order as their values, with NaN above all.
  template <class D>
  static OPTIMCORE_DEVICE_INLINE D combine(D a, D b) {
    return select(as_bits(a) > as_bits(b), a, b);
  }
};

}  // namespace optimcore::detail
