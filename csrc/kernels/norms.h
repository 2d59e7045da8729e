// Measuring whole tensors.
#pragma once

#include "kernels/kernel.h"
#include "kernels/math.h"

namespace optimcore::detail {

/// Reduces operand `kOperand` of each item.
template <class R, int N = kPair, int kOperand = 0>
struct Measure : Kernel {
  using Reducer = R;
  static constexpr int kOperands = N;
  static constexpr int kSums = 1;

  template <class At, class Accumulators>
  OPTIMCORE_KERNEL void operator()(const At& at, Nothing /*constants*/, Accumulators& sums) const {
    sums[0].add(load(at, kOperand));
  }
};

/// One number for each item, or with a stride of zero the same for all.
struct PerItem {
  const double* values = nullptr;
  std::uint32_t stride = 1;

  OPTIMCORE_KERNEL double operator[](std::uint32_t item) const { return values[item * stride]; }
};

/// A norm's order. Any but 1, 2 and infinity is measured in units of the largest magnitude, or
/// high powers would leave even double's range.
struct NormOrder {
  double p;
  PerItem peaks;

  OPTIMCORE_KERNEL double norm(double total, std::uint32_t item) const {
    if (peaks.values == nullptr) return p == 2 ? sqrt(total) : total;
    const double peak = peaks[item];
    return peak == 0 || !is_finite(peak) ? peak : peak * ::pow(total, 1 / p);
  }
};

struct MeasurePowers : Kernel {
  using Reducer = Sum;
  static constexpr int kOperands = kPair;
  static constexpr int kSums = 1;
  static constexpr int kDepth = 1;

  NormOrder order;

  struct Power {
    double peak, p;

    template <class D>
    OPTIMCORE_KERNEL D operator()(D x) const {
      const D share = abs(x) / peak;
      return select(share > 0.0, exponential<double>(p * logarithm(share)), D(0.0));
    }
  };

  template <class T>
  OPTIMCORE_KERNEL Power constants(std::uint32_t item) const {
    return {order.peaks[item], order.p};
  }
  template <class At, class Accumulators>
  OPTIMCORE_KERNEL void operator()(const At& at, const Power& power, Accumulators& sums) const {
    sums[0].add(load(at, 0), power);
  }
};

/// Reports the norm of all items, and what brings that within a limit.
template <class R>
struct ReportNorm : Decision {
  using Reducer = R;

  NormOrder order;
  Output out;
  Scalar limit;
  double* factor;  ///< Optional.

  OPTIMCORE_KERNEL void report(double total) const {
    const double norm = order.norm(total, 0);
    out.write(norm);
    if (factor != nullptr) *factor = clip_factor(norm, read(limit));
  }
  OPTIMCORE_KERNEL void operator()(double /*total*/, std::uint32_t /*item*/) const {}
};

struct ReportEachNorm : Decision {
  NormOrder order;
  const double* totals;
  Output out;

  OPTIMCORE_KERNEL void operator()(double /*total*/, std::uint32_t item) const {
    out.write(order.norm(totals[item], item), item);
  }
};

}  // namespace optimcore::detail
