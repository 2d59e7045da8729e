// Measuring gradients one after another, as a backward pass delivers them.
#pragma once

#include <limits>
#include <optional>
#include <span>

#include "backend/kernel.h"
#include "backend/math.h"
#include "optimcore/context.h"

namespace optimcore::detail {

/// A gradient's place in a step. A table of these, in the order of arrival, describes the step.
struct Arrival {
  /// A hash of which gradients have come so far, and in what order.
  double order;
  /// Up to and including this one: the sum of squares, or its share of the step's total.
  double value;
};

/// Some gradients that follow the `first` of a step.
struct Arrivals {
  std::size_t first;
  /// Each with the share of all elements that have then come.
  std::span<const Arrival> own;
  /// float64 tables of two columns. `sums` gets the rows from `first` on.
  Tensor sums;
  /// The last finite step, as shares. Without it each gradient is clipped by itself.
  std::optional<Tensor> history;
  bool skip_nonfinite;
};

/// Leaves in the float64 vector `out` each gradient's sum of squares, with a step's own bits. With
/// `arrivals`, it leaves the square of the norm that each is to be clipped and skipped by.
void measure_gradients(std::span<const Tensor> grads, const Tensor& out,
                       const std::optional<Arrivals>& arrivals, const Context& context);

struct EstimateNorms : Decision {
  const double* squares;
  double* out;
  std::uint32_t count, first;
  const Arrival* own;  ///< Null to copy the squares as they are.
  Arrival* sums;
  const Arrival* history;
  bool skip_nonfinite;

  OPTIMCORE_DEVICE_INLINE void operator()(double /*total*/, std::uint32_t k) const {
    if (own == nullptr) out[k] = squares[k];
  }

  OPTIMCORE_DEVICE_INLINE void report(double /*total*/) const {
    if (own == nullptr) return;
    double sum = first > 0 ? sums[first - 1].value : 0;
    for (std::uint32_t k = 0; k < count; ++k) {
      sum += squares[k];
      sums[first + k] = {own[k].order, sum};
      const bool alone = history == nullptr && (is_finite(sum) || !skip_nonfinite);
      out[k] = alone ? squares[k] : estimate(sum, k);
    }
  }

  /// The step's total, if the gradients so far have the same share of it as last time.
  OPTIMCORE_DEVICE_INLINE double estimate(double sum, std::uint32_t k) const {
    if (sum == 0 || !is_finite(sum)) return sum;
    const Arrival last = history[first + k];
    const bool is_known = last.order == own[k].order && last.value > 0;
    const double total = sum / (is_known ? last.value : own[k].value);
    return is_finite(total) ? total : std::numeric_limits<double>::max();
  }
};

}  // namespace optimcore::detail
