// The elementary functions of a rule, on a register of doubles, for any input.
#pragma once

#include "backend/cpu/lanes.h"
#include "backend/math.h"
#include "optim/program/instruction.h"

namespace optimcore::detail::cpu::OPTIMCORE_ISA {

OPTIMCORE_DEVICE_INLINE Doubles with_sign_of(Doubles sign, Doubles size) {
  return as_floats(as_bits(size) | (as_bits(sign) & (1ULL << 63)));
}

OPTIMCORE_DEVICE_INLINE Doubles floor_of(Doubles x) {
  // Adding 2^52 rounds to a whole number, and anything as large is one already.
  const Doubles nearest = with_sign_of(x, abs(x) + 0x1p52 - 0x1p52);
  return select(abs(x) < 0x1p52, select(nearest > x, nearest - 1.0, nearest), x);
}

OPTIMCORE_DEVICE_INLINE Doubles log_of(Doubles x) {
  const auto is_subnormal = x < 0x1p-1022;
  const Doubles found = logarithm(select(is_subnormal, x * 0x1p54, x)) -
                        select(is_subnormal, Doubles(54 * 0.6931471805599453), Doubles(0.0));
  const Doubles at_most_zero = select(x == 0.0, Doubles(-kInfinity), Doubles(NAN));
  return select(x > 0.0, select(x < kInfinity, found, x), at_most_zero);
}

OPTIMCORE_DEVICE_INLINE Doubles tanh_of(Doubles x) {
  // Near zero, Lambert's continued fraction avoids the exponential's cancellation.
  Doubles fraction = 13.0;
  for (int k = 11; k > 0; k -= 2) fraction = static_cast<double>(k) + x * x / fraction;
  const Doubles far = 1.0 - 2.0 / (exponential<double>(2.0 * abs(x)) + 1.0);
  return select(abs(x) < 0.25, x / fraction, with_sign_of(x, far));
}

/// The angle of the point (`across`, `up`).
OPTIMCORE_DEVICE_INLINE Doubles atan2_of(Doubles up, Doubles across) {
  constexpr double kPi = 3.141592653589793;
  const auto is_steep = abs(up) > abs(across);
  const Doubles small = select(is_steep, abs(across), abs(up));
  const Doubles large = select(is_steep, abs(up), abs(across));
  const Doubles slope =
      select(small == large, select(large == 0.0, large, Doubles(1.0)), small / large);
  // Turning by 45 degrees brings the slope below 0.42, where the series soon converges.
  const auto is_turned = slope > 0.41421356237309503;
  const Doubles t = select(is_turned, (slope - 1.0) / (slope + 1.0), slope),
                minus_square = 0.0 - t * t;
  Doubles series = 1.0 / 39;
#pragma GCC unroll 20
  for (int k = 37; k > 0; k -= 2) series = multiply_add(series, minus_square, Doubles(1.0 / k));
  Doubles angle = t * series + select(is_turned, Doubles(kPi / 4), Doubles(0.0));
  angle = select(is_steep, kPi / 2 - angle, angle);
  return with_sign_of(up, select(with_sign_of(across, 1.0) < 0.0, kPi - angle, angle));
}

OPTIMCORE_DEVICE_INLINE Doubles power_of(Doubles x, Doubles y) {
  const Doubles size = select(abs(x) == 1.0, abs(x), exponential<double>(y * log_of(abs(x))));
  const Doubles if_whole = select(floor_of(0.5 * y) == 0.5 * y, size, with_sign_of(x, size));
  const Doubles otherwise = select(x < 0.0, select(x == -kInfinity, size, Doubles(NAN)), size);
  return select(y == 0.0, Doubles(1.0), select(floor_of(y) == y, if_whole, otherwise));
}

OPTIMCORE_DEVICE_INLINE Doubles elementary_lanes(program::Op op, Doubles x, Doubles y) {
  switch (op) {
    case program::Op::exp: return exponential<double>(x);
    case program::Op::log: return log_of(x);
    case program::Op::tanh: return tanh_of(x);
    case program::Op::floor: return floor_of(x);
    case program::Op::atan2: return atan2_of(x, y);
    default: return power_of(x, y);
  }
}

/// In double, which rounds well and keeps subnormal results.
OPTIMCORE_DEVICE_INLINE Floats elementary_lanes(program::Op op, Floats x, Floats y) {
  using Half = Register<float, kRegisterBytes / 2>::type;
  const Doubles xs[] = {widen<0>(x), widen<1>(x)}, ys[] = {widen<0>(y), widen<1>(y)};
  Half halves[2];
#pragma GCC unroll 1
  for (int k = 0; k < 2; ++k)
    halves[k] = __builtin_convertvector(elementary_lanes(op, xs[k], ys[k]).v, Half);
  return __builtin_bit_cast(Floats, halves);
}

}  // namespace optimcore::detail::cpu::OPTIMCORE_ISA
