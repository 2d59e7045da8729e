// The clip and skip decision, which all parameters of a step share.
#pragma once

#include "backend/scalars.h"

namespace optimcore::detail {

/// Each function takes the gradients' sum of squares, before unscaling.
struct ClipDecision {
  Scalar grad_scale;
  Scalar given_norm;
  Scalar skip_if;
  bool norm_is_given;
  bool skip_nonfinite;
  Scalar max_norm;
  /// If not null, each entry is clipped and skipped as if this were the sum of all squares.
  const double* own_squares;

  /// Optional places for the results.
  struct Results {
    Output norm;
    bool* skipped = nullptr;
    std::int64_t* step_count = nullptr;
  } results;

  OPTIMCORE_DEVICE_INLINE double norm(double squares) const {
    return norm_is_given ? read(given_norm) : sqrt(squares) / read(grad_scale);
  }
  OPTIMCORE_DEVICE_INLINE bool skips(double squares) const {
    return (skip_nonfinite && !is_finite(norm(squares))) || read(skip_if) != 0;
  }
  /// What unscales and clips a gradient.
  OPTIMCORE_DEVICE_INLINE double factor(double squares) const {
    return clip_factor(norm(squares), read(max_norm)) / read(grad_scale);
  }

  OPTIMCORE_DEVICE_INLINE void report(double squares) const {
    const bool skipped = skips(squares);
    results.norm.write(norm(squares));
    if (results.skipped != nullptr) *results.skipped = skipped;
    if (results.step_count != nullptr && !skipped) ++*results.step_count;
  }
};

}  // namespace optimcore::detail
