// Widening on the way in and rounding on the way out, master weights included.
//
// `at` is a backend's access to one group of lanes of an entry. It has the lane type V, dtype(k)
// and has(k) for operand k, and read and write in three forms: plain for values stored as V's own
// type, `_half` for float16, and `_bits` for raw 16-bit values in 32-bit lanes. A backend may have
// a quicker `write_bfloat` of its own.
#pragma once

#include <type_traits>

#include "backend/multi_tensor.h"

namespace optimcore::detail {

template <class At>
inline constexpr bool kIsDouble = std::is_same_v<typename At::Real, double>;

template <class At>
OPTIMCORE_DEVICE_INLINE typename At::V load(const At& at, int operand) {
  if constexpr (!kIsDouble<At>) {
    if (at.dtype(operand) == DType::bfloat16) return as_floats(at.read_bits(operand) << 16);
    if (at.dtype(operand) == DType::float16) return at.read_half(operand);
  }
  return at.read(operand);
}

/// The bits of `x`, with any NaN replaced by one that rounding to bfloat16 leaves a NaN.
template <class V>
OPTIMCORE_DEVICE_INLINE auto roundable_bits(V x) {
  using Bits = decltype(as_bits(x));
  return select(x != x, Bits(0x7FC00000U), as_bits(x));  // NOLINT(misc-redundant-expression)
}

/// The nearest bfloat16 value, with ties to even.
template <class V>
OPTIMCORE_DEVICE_INLINE V round_to_bfloat(V x) {
  const auto bits = roundable_bits(x);
  return as_floats((bits + 0x7FFFU + ((bits >> 16) & 1U)) & 0xFFFF0000U);
}

/// Rounds to nearest, ties to even.
template <class At>
OPTIMCORE_DEVICE_INLINE void store(const At& at, int operand, typename At::V x) {
  if constexpr (!kIsDouble<At>) {
    if (at.dtype(operand) == DType::bfloat16) {
      if constexpr (requires { at.write_bfloat(operand, x); }) {
        return at.write_bfloat(operand, x);
      } else {
        return at.write_bits(operand, as_bits(round_to_bfloat(x)) >> 16);
      }
    }
    if (at.dtype(operand) == DType::float16) return at.write_half(operand, x);
  }
  at.write(operand, x);
}

/// The full-precision value of a weight. The visible weight wins if someone has overwritten it.
template <class At>
OPTIMCORE_DEVICE_INLINE typename At::V load_weight(const At& at, int weight, int master) {
  const auto visible = load(at, weight);
  if constexpr (!kIsDouble<At>) {
    if (at.dtype(weight) == DType::bfloat16) {
      // The remainder is the signed distance, in float32 steps, from the visible weight. A stale
      // one is within half a bfloat16 step of any weight but zero, infinity and NaN.
      const auto remainder = (at.read_bits(master) ^ 0x8000U) - 0x8000U;
      const auto magnitude = as_bits(visible) & 0x7FFFFFFFU;
      const auto ordinary = magnitude - 1U < 0x7F7FFFFFU;
      return select(ordinary, as_floats(as_bits(visible) + remainder), visible);
    }
    if (at.dtype(weight) == DType::float16) {
      const auto copy = at.read(master);
      return select(round_to_half(copy) == visible, copy, visible);
    }
  }
  return visible;
}

/// What the weight itself holds once `store_weight` has stored `p`.
template <class At>
OPTIMCORE_DEVICE_INLINE auto visible_weight(const At& at, int weight, typename At::V p) {
  if constexpr (!kIsDouble<At>) {
    if (at.dtype(weight) == DType::bfloat16)
      return as_floats((roundable_bits(p) + 0x8000U) & 0xFFFF0000U);
    if (at.dtype(weight) == DType::float16) return round_to_half(p);
  }
  return p;
}

template <class At>
OPTIMCORE_DEVICE_INLINE void store_weight(const At& at, int weight, int master, typename At::V p) {
  if constexpr (!kIsDouble<At>) {
    if (at.dtype(weight) == DType::bfloat16) {
      // Ties go away from zero, so that every remainder fits a signed 16-bit number.
      const auto bits = roundable_bits(p);
      at.write_bits(weight, (bits + 0x8000U) >> 16);
      return at.write_bits(master, bits);
    }
    if (at.dtype(weight) == DType::float16) at.write(master, p);
  }
  store(at, weight, p);
}

}  // namespace optimcore::detail
