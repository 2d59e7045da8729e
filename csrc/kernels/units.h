// One number for each unit of a tensor: measuring it, keeping it, and spreading it out again.
#pragma once

#include "kernels/matrix.h"
#include "kernels/norms.h"

namespace optimcore::detail {

/// A number for each unit, in whichever precisions the items are computed in.
struct PerUnit {
  float* narrow = nullptr;
  double* wide = nullptr;

  OPTIMCORE_KERNEL void set(std::int64_t unit, double value) const {
    if (narrow != nullptr) narrow[unit] = static_cast<float>(value);
    if (wide != nullptr) wide[unit] = value;
  }
  /// A factor too small for float32 is kept as a negative multiple of `kTinyFactor`.
  OPTIMCORE_KERNEL void set_factor(std::int64_t unit, double factor) const {
    set(unit, factor < kTinyFactor ? -factor / kTinyFactor : factor);
  }
  template <class T>
  OPTIMCORE_KERNEL const T* from(std::int64_t unit) const {
    if constexpr (sizeof(T) == sizeof(float)) {
      return narrow + unit;
    } else {
      return wide + unit;
    }
  }
};

/// Multiplies by factors that `set_factor` has kept.
template <class T, class V>
OPTIMCORE_KERNEL V times_kept(V x, V factor) {
  return select(factor < T(0), x * T(-kTinyFactor), x) * factor;
}

/// What a kernel needs to spread an item's numbers over its lanes.
template <class T>
struct Spreader {
  Matrix matrix;
  const T* values;

  template <class At>
  OPTIMCORE_KERNEL auto over(const At& at) const {
    return at.spread(values, matrix, matrix.by_column);
  }
};

struct UnitKernel : Kernel {
  static constexpr int kOperands = kPair;

  const Matrix* matrices;
  PerUnit values;

  template <class T>
  OPTIMCORE_KERNEL Spreader<T> constants(std::uint32_t item) const {
    return {matrices[item], values.from<T>(matrices[item].first_unit)};
  }
};

struct UnitNorms : Measure<Squares> {
  const Matrix* matrices;
  PerUnit norms;

  OPTIMCORE_KERNEL auto finisher(std::uint32_t item) const {
    return
        [norms = norms, first = matrices[item].first_unit](std::int64_t unit, const auto& squares) {
          norms.set(first + unit, sqrt(squares[0]));
        };
  }
};

/// Writes each unit's number all over that unit of the second operand.
struct SpreadUnits : UnitKernel {
  template <class At, class Constants>
  OPTIMCORE_KERNEL void operator()(const At& at, const Constants& c) const {
    at.write(1, c.over(at));
  }
};

}  // namespace optimcore::detail
