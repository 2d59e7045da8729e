// Single numbers where the data is: reading them, writing them, and scaling lanes by them.
#pragma once

#include <cmath>
#include <cstring>

#include "backend/multi_tensor.h"
#include "core/ranges.h"

namespace optimcore::detail {

// What formulas expect of lanes, for a plain number.
using std::abs;
using std::sqrt;

template <class T>
OPTIMCORE_DEVICE_INLINE T select(bool condition, T yes, T no) {
  return condition ? yes : no;
}

/// The larger value, or NaN if either is.
template <class V>
OPTIMCORE_DEVICE_INLINE V maximum(V a, V b) {
  return select(a != a, a, select(a > b, a, b));  // NOLINT(misc-redundant-expression)
}

OPTIMCORE_DEVICE_INLINE float multiply_add(float a, float b, float c) { return ::fmaf(a, b, c); }
OPTIMCORE_DEVICE_INLINE double multiply_add(double a, double b, double c) { return ::fma(a, b, c); }

OPTIMCORE_DEVICE_INLINE double reciprocal_root(double x) {
#ifdef __CUDACC__
  return ::rsqrt(x);
#else
  return 1 / sqrt(x);
#endif
}

template <class T>
OPTIMCORE_DEVICE_INLINE T read_as(const void* address) {
#ifdef __CUDACC__
  return *static_cast<const T*>(address);  // It is aligned, which a copy of bytes would not use.
#else
  T value;
  ::memcpy(&value, address, sizeof value);
  return value;
#endif
}

template <class T>
OPTIMCORE_DEVICE_INLINE void write_as(void* address, T value) {
#ifdef __CUDACC__
  *static_cast<T*>(address) = value;
#else
  ::memcpy(address, &value, sizeof value);
#endif
}

OPTIMCORE_DEVICE_INLINE std::uint64_t as_bits(double x) {
  return __builtin_bit_cast(std::uint64_t, x);
}
OPTIMCORE_DEVICE_INLINE double as_floats(std::uint64_t x) { return __builtin_bit_cast(double, x); }

/// `T` must be at least as wide as `dtype`.
template <class T = double>
OPTIMCORE_DEVICE_INLINE T read_at(const void* address, DType dtype) {
  if (sizeof(T) == sizeof(double) && dtype == DType::float64) return read_as<T>(address);
  if (dtype == DType::float32) return read_as<float>(address);
  const std::uint32_t bits = read_as<std::uint16_t>(address);
  if (dtype == DType::bfloat16) return __builtin_bit_cast(float, bits << 16);
  const int exponent = static_cast<int>(bits >> 10) & 31;
  const T fraction = bits & 1023U;
  const T sign = bits >> 15 != 0 ? -1 : 1;
  if (exponent == 31) return fraction == 0 ? sign * T(kInfinity) : T(NAN);
  return sign *
         (exponent == 0 ? fraction * 0x1p-24F : (1024 + fraction) * 0x1p-25F * (1U << exponent));
}

OPTIMCORE_DEVICE_INLINE double read(const Scalar& scalar) {
  return scalar.data != nullptr ? read_at(scalar.data, scalar.dtype) : scalar.value;
}

/// Rounds to nearest, ties to even.
OPTIMCORE_DEVICE_INLINE void write_at(void* address, DType dtype, double value) {
  if (dtype == DType::float64) return write_as(address, value);
  if (dtype == DType::float32) return write_as(address, static_cast<float>(value));
  const int digits = dtype == DType::float16 ? 10 : 7;
  const int least = dtype == DType::float16 ? -14 : -126;
  const int infinity = 0x7FFF >> digits << digits;
  const int own = static_cast<int>(as_bits(abs(value)) >> 52) - 1023;
  int bits = value != value ? 0x7FFF : infinity;  // NOLINT(misc-redundant-expression)
  if (own <= 1 - least) {
    // A fraction that rounds up to 2 carries into the exponent, as far as infinity.
    const int exponent = own > least ? own : least;
    bits = ((exponent - least) << digits) +
           static_cast<int>(::rint(::ldexp(abs(value), digits - exponent)));
  }
  write_as(address, static_cast<std::uint16_t>(bits | (as_bits(value) >> 63 << 15)));
}

/// An optional place for float32 or float64 results.
struct Output {
  char* data = nullptr;
  std::int64_t stride = 0;
  bool wide = false;

  OPTIMCORE_DEVICE_INLINE void write(double value, std::int64_t index = 0) const {
    if (data == nullptr) return;
    if (wide) return write_as(data + index * stride, value);
    write_as(data + index * stride, static_cast<float>(value));
  }
};

inline constexpr double kTinyFactor = 0x1p-100;

/// A multiplier in two parts, because clipping a huge float32 norm takes one below float32's range.
/// The first part is a power of two, and 1 for any ordinary factor.
template <class T>
struct Factor {
  T coarse;
  T fine;

  OPTIMCORE_DEVICE_INLINE void set(double factor) {
    // Each thread of a GPU may run this, so it compares bits, and not doubles.
    const std::uint64_t size = as_bits(factor) << 1;
    const bool is_tiny = size != 0 && size < as_bits(kTinyFactor) << 1;
    const bool is_huge = size > as_bits(1 / kTinyFactor) << 1;
    coarse = is_tiny ? T(kTinyFactor) : is_huge ? T(1 / kTinyFactor) : T(1);
    fine = is_tiny || is_huge ? factor / coarse : factor;
  }
  template <class V>
  OPTIMCORE_DEVICE_INLINE V times(V x) const {
    return x * coarse * fine;
  }
};

OPTIMCORE_DEVICE_INLINE bool is_finite(double x) { return abs(x) <= kLargest; }

/// What brings `norm` within `limit`. A non-finite norm gives 1, so that it does not spread.
OPTIMCORE_DEVICE_INLINE double clip_factor(double norm, double limit) {
  return is_finite(norm) && norm > limit ? limit / norm : 1;
}

/// Constants for one entry, in the precision that it is computed in.
template <template <class> class Constants>
union InPrecision {
  Constants<float> as_float;
  Constants<double> as_double;

  template <class T>
  OPTIMCORE_DEVICE_INLINE const Constants<T>& as() const {
    if constexpr (sizeof(T) == sizeof(float)) {
      return as_float;
    } else {
      return as_double;
    }
  }
  template <class Fill>
  OPTIMCORE_DEVICE_INLINE void fill(DType dtype, Fill&& fill_in) {
    if (dtype == DType::float64) return fill_in(as_double);
    fill_in(as_float);
  }
};

}  // namespace optimcore::detail
