// The logistic function, which is most of the work in group norm with SiLU.
#pragma once

#include "backend/cpu/lanes.h"
#include "backend/math.h"

namespace optimcore::detail::cpu::OPTIMCORE_ISA {

OPTIMCORE_DEVICE_INLINE Doubles sigmoid(Doubles z) {
  return 1.0 / (1.0 + exponential<double>(0.0 - z));
}

/// Arranged for a short chain of dependent operations. A NaN may be lost, so callers multiply by z.
OPTIMCORE_DEVICE_INLINE Floats sigmoid(Floats z) {
  const Floats t = clamp(z * -1.44269504F, -64, 128);  // 2 to the 128 is infinity, which gives 0.
  constexpr float kRounder = 0x1.8p23F + 127;  // Leaves a biased exponent in the lowest bits.
  const Floats shifted = t + kRounder;
  const Floats r = t - (shifted - kRounder);
  const Floats square = r * r;
  // A minimax fit to 2^r between -1/2 and 1/2, good to 1e-7.
  const auto line = [&](float constant, float slope) {
    return multiply_add(r, Floats(slope), Floats(constant));
  };
  const Floats high =
      multiply_add(line(0.00967151297F, 0.00132647274F), square, line(0.240222421F, 0.0555073375F));
  const Floats fraction = multiply_add(high, square, line(1, 0.693146978F));
  return 1.0F / multiply_add(fraction, as_floats(as_bits(shifted) << 23), Floats(1));
}

}  // namespace optimcore::detail::cpu::OPTIMCORE_ISA
