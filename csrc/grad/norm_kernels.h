// Measuring whole tensors.
#pragma once

#include "backend/kernel.h"
#include "backend/math.h"

namespace optimcore::detail {

/// Reduces the first operand of each entry. With fewer `kLoads` in flight, 16-bit data would leave
/// a GPU's memory partly idle.
template <class R, int kLoads = 8>
struct Measure : Kernel {
  using Reducer = R;
  static constexpr int kOperands = kPair;
  static constexpr int kSums = 1;
  static constexpr int kDepth = kLoads;

  template <class At, class Accumulators>
  OPTIMCORE_DEVICE_INLINE void operator()(const At& at, Nothing /*constants*/,
                                          Accumulators& sums) const {
    sums[0].add(load(at, 0));
  }
};

/// The same for each row or column, where a thread's share is shorter.
template <class R>
using MeasureUnits = Measure<R, Kernel::kDepth>;

/// One number for each entry, or with a stride of zero the same for all.
struct PerEntry {
  const double* values = nullptr;
  std::uint32_t stride = 1;

  OPTIMCORE_DEVICE_INLINE double operator[](std::uint32_t entry) const {
    return values[entry * stride];
  }
};

/// A norm's order. Any but 1, 2 and infinity is measured in units of the largest magnitude, or
/// high powers would leave even double's range.
struct NormOrder {
  double p;
  PerEntry peaks;

  OPTIMCORE_DEVICE_INLINE double norm(double total, std::uint32_t entry) const {
    if (peaks.values == nullptr) return p == 2 ? sqrt(total) : total;
    const double peak = peaks[entry];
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
    OPTIMCORE_DEVICE_INLINE D operator()(D x) const {
      const D share = abs(x) / peak;
      return select(share > 0.0, exponential<double>(p * logarithm(share)), D(0.0));
    }
  };

  template <class T>
  OPTIMCORE_DEVICE_INLINE Power constants(std::uint32_t entry) const {
    return {order.peaks[entry], order.p};
  }
  template <class At, class Accumulators>
  OPTIMCORE_DEVICE_INLINE void operator()(const At& at, const Power& power,
                                          Accumulators& sums) const {
    sums[0].add(load(at, 0), power);
  }
};

/// Reports the norm of all entries, and what brings that within a limit.
template <class R>
struct ReportNorm : Decision {
  using Reducer = R;

  NormOrder order;
  Output out;
  Scalar limit;
  double* factor;  ///< Optional.

  OPTIMCORE_DEVICE_INLINE void report(double total) const {
    const double norm = order.norm(total, 0);
    out.write(norm);
    if (factor != nullptr) *factor = clip_factor(norm, read(limit));
  }
  OPTIMCORE_DEVICE_INLINE void operator()(double /*total*/, std::uint32_t /*entry*/) const {}
};

struct ReportEachNorm : Decision {
  NormOrder order;
  const double* totals;
  Output out;

  OPTIMCORE_DEVICE_INLINE void operator()(double /*total*/, std::uint32_t entry) const {
    out.write(order.norm(totals[entry], entry), entry);
  }
};

}  // namespace optimcore::detail
