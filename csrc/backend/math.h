// Elementary functions on lanes, to about the last place of their type.
#pragma once

#include "backend/scalars.h"

namespace optimcore::detail {

/// `e` to the power `x`, for lanes V of T. Results below the least normal number are zero.
template <class T, class V>
OPTIMCORE_DEVICE_INLINE V exponential(V x) {
  constexpr bool kWide = sizeof(T) == 8;
  constexpr int kFractionBits = kWide ? 52 : 23;
  constexpr T kReach = kWide ? 708 : 87;
  // Adding this leaves the nearest whole number in the lowest bits.
  constexpr T kRounder = kWide ? 0x1.8p52 : 0x1.8p23;
  const V shifted = multiply_add(x, V(T(1.4426950408889634)), V(kRounder));
  const V whole = shifted - kRounder;
  // The logarithm of 2 comes in two parts. The first is short, so that its product is exact.
  const V rough = multiply_add(whole, V(T(-0.693145751953125)), x);
  const V rest = multiply_add(whole, V(T(-1.4286068203094173e-6)), rough);

  constexpr int kDegree = kWide ? 13 : 7;
  constexpr double kLastTerm = kWide ? 1 / 6227020800.0 : 1 / 5040.0;
  double term = kLastTerm;
  V series = T(term);
  OPTIMCORE_UNROLL
  for (int k = kDegree; k > 0; --k) series = multiply_add(series, rest, V(T(term *= k)));

  const V power_of_two = as_floats((as_bits(shifted) << kFractionBits) + as_bits(V(T(1))));
  return select(x < -kReach, V(T(0)), select(x > kReach, V(T(kInfinity)), series * power_of_two));
}

/// The natural logarithm of positive, normal doubles.
template <class D>
OPTIMCORE_DEVICE_INLINE D logarithm(D x) {
  // x is split into a power of two and a fraction between the square roots of 1/2 and 2.
  constexpr std::uint64_t kRootHalf = 0x3FE6A09E667F3BCD;
  const auto bits = as_bits(x) + (0x3FF0000000000000 - kRootHalf);
  const D fraction = as_floats((bits & 0xFFFFFFFFFFFFFU) + kRootHalf);
  const D exponent = as_floats((bits >> 52) | 0x4330000000000000U) - (0x1p52 + 1023);

  const D s = (fraction - 1.0) / (fraction + 1.0);
  D series = 2.0 / 19;
  OPTIMCORE_UNROLL
  for (int k = 17; k > 0; k -= 2) series = multiply_add(series, s * s, D(2.0 / k));
  return multiply_add(exponent, D(0.6931471805599453), series * s);
}

}  // namespace optimcore::detail
