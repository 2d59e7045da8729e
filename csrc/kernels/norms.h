// Measuring tensors. All sums are in double, where no square of a float32 overflows or underflows.
#pragma once

#include "kernels/kernel.h"

namespace optimcore::detail {

struct Squares {
  static constexpr auto kCombine = Totals::Combine::sum;

  template <class D>
  static OPTIMCORE_KERNEL D absorb(D total, D x) {
    return multiply_add(x, x, total);
  }
  template <class D>
  static OPTIMCORE_KERNEL D combine(D a, D b) {
    return a + b;
  }
};

/// Reduces operand `kOperand` of each item.
template <class R, int N = 1, int kOperand = 0>
struct Measure : Kernel {
  using Reducer = R;
  static constexpr int kOperands = N;
  static constexpr int kSums = 1;

  template <class At, class Accumulators>
  OPTIMCORE_KERNEL void operator()(const At& at, Nothing /*constants*/, Accumulators& sums) const {
    sums[0].add(load(at, kOperand));
  }
};

struct ReportNorm {
  using Reducer = Squares;
  Output out;

  OPTIMCORE_KERNEL void report(double total) const { out.write(sqrt(total)); }
  OPTIMCORE_KERNEL void operator()(double /*total*/, std::uint32_t /*item*/) const {}
};

}  // namespace optimcore::detail
