// One number for each unit of a tensor: measuring it, keeping it, and spreading it out again.
#pragma once

#include "backend/matrix.h"
#include "grad/norm_kernels.h"

namespace optimcore::detail {

/// A number for each unit, in whichever precisions the entries are computed in.
struct PerUnit {
  float* as_float = nullptr;
  double* as_double = nullptr;

  OPTIMCORE_DEVICE_INLINE void set(std::int64_t unit, double value) const {
    if (as_float != nullptr) as_float[unit] = static_cast<float>(value);
    if (as_double != nullptr) as_double[unit] = value;
  }
  /// A factor too small for float32 is kept as a negative multiple of `kTinyFactor`.
  OPTIMCORE_DEVICE_INLINE void set_factor(std::int64_t unit, double factor) const {
    set(unit, factor < kTinyFactor ? -factor / kTinyFactor : factor);
  }
  template <class T>
  OPTIMCORE_DEVICE_INLINE const T* from(std::int64_t unit) const {
    if constexpr (sizeof(T) == sizeof(float)) {
      return as_float + unit;
    } else {
      return as_double + unit;
    }
  }
};

/// Multiplies by factors that `set_factor` has kept.
template <class T, class V>
OPTIMCORE_DEVICE_INLINE V times_kept(V x, V factor) {
  return select(factor < T(0), x * T(-kTinyFactor), x) * factor;
}

/// What a kernel needs to spread an entry's numbers over its lanes.
template <class T>
struct Spreader {
  Matrix matrix;
  const T* values;

  template <class At>
  OPTIMCORE_DEVICE_INLINE auto over(const At& at) const {
    return at.spread(values, matrix, matrix.by_column);
  }
};

struct UnitKernel : Kernel {
  static constexpr int kOperands = kPair;

  const Matrix* matrices;
  PerUnit values;

  template <class T>
  OPTIMCORE_DEVICE_INLINE Spreader<T> constants(std::uint32_t entry) const {
    return {matrices[entry], values.from<T>(matrices[entry].first_unit)};
  }
};

struct UnitNorms : MeasureUnits<SumSquares> {
  const Matrix* matrices;
  PerUnit norms;

  OPTIMCORE_DEVICE_INLINE auto finisher(std::uint32_t entry) const {
    return
        [norms = norms, first = matrices[entry].first_unit](
            std::int64_t unit, const auto& squares) { norms.set(first + unit, sqrt(squares[0])); };
  }
};

/// Writes each unit's number all over that unit of the second operand.
struct SpreadUnits : UnitKernel {
  template <class At, class Constants>
  OPTIMCORE_DEVICE_INLINE void operator()(const At& at, const Constants& c) const {
    at.write(1, c.over(at));
  }
};

}  // namespace optimcore::detail
