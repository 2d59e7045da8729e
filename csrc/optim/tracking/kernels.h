// From the tallies of a step's passes to the norms of each gradient, update and weight.
#pragma once

#include "grad/norm_kernels.h"

namespace optimcore::detail {

enum TrackedNorm : std::uint8_t { kGradNorm, kUpdateNorm, kWeightNorm, kTrackedNorms };

/// An entry is a *run* of chunks of one parameter, and its operands are their two tallies.
struct AddUpTallies : Kernel {
  using Reducer = Sum;
  static constexpr int kOperands = kPair;
  static constexpr int kSums = 2;
  static constexpr int kDepth = 2;

  template <class At, class Accumulators>
  OPTIMCORE_DEVICE_INLINE void operator()(const At& at, Nothing /*constants*/,
                                          Accumulators& sums) const {
    sums[0].add(at.read(0));
    sums[1].add(at.read(1));
  }
};

/// Those totals, by parameter.
struct RunTotals {
  const std::uint32_t* first_run;  ///< For each parameter, and one past the last.
  const double* totals;

  /// `k` is 0 for the update's squares, and 1 for the weight's.
  OPTIMCORE_DEVICE_INLINE double of(std::uint32_t param, int k) const {
    double total = 0;
    for (std::size_t run = first_run[param]; run < first_run[param + 1]; ++run)
      total += totals[2 * run + k];
    return total;
  }
  OPTIMCORE_DEVICE_INLINE bool was_idle(std::uint32_t param) const { return of(param, 0) < 0; }
};

/// Measures the weights that the step has left alone, as it does when it is skipped.
struct MeasureUnmoved : Measure<SumSquares> {
  /// Nearly always its blocks have nothing to do, so it has few.
  static constexpr std::uint32_t kChunk = 1 << 18;

  RunTotals runs;

  OPTIMCORE_DEVICE_INLINE bool idle(std::uint32_t entry) const { return !runs.was_idle(entry); }
};

/// Fills a table that has this rank's three sums of squares in each parameter's row.
struct CollectSquares : Decision {
  RunTotals runs;
  const double *of_gradients, *of_unmoved;
  double* table;

  OPTIMCORE_DEVICE_INLINE void operator()(double /*total*/, std::uint32_t entry) const {
    double* row = table + std::size_t{entry} * kTrackedNorms;
    const bool idle = runs.was_idle(entry);
    row[kGradNorm] = of_gradients[entry];
    row[kUpdateNorm] = idle ? 0 : runs.of(entry, 0);
    row[kWeightNorm] = idle ? of_unmoved[entry] : runs.of(entry, 1);
  }
};

/// Its entries are all positions in the optimizer's list.
struct ReportTrackedNorms : Decision {
  static constexpr std::uint32_t kNoRow = ~std::uint32_t{0};

  const std::uint32_t* rows;
  const double* table;
  Scalar grad_scale;
  std::array<Output, kTrackedNorms> out;

  OPTIMCORE_DEVICE_INLINE void operator()(double /*total*/, std::uint32_t position) const {
    const std::uint32_t row = rows[position];
    const auto norm = [&](int k) {
      return row == kNoRow ? 0 : sqrt(table[std::size_t{row} * kTrackedNorms + k]);
    };
    out[kGradNorm].write(norm(kGradNorm) / read(grad_scale), position);
    out[kUpdateNorm].write(norm(kUpdateNorm), position);
    out[kWeightNorm].write(norm(kWeightNorm), position);
  }
};

// Each backend expands this.
#define OPTIMCORE_TRACKING_KERNELS OPTIMCORE_REDUCE(AddUpTallies) OPTIMCORE_REDUCE(MeasureUnmoved)

}  // namespace optimcore::detail
