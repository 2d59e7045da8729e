// int8 state, as docs/checkpoints.md describes it.
//
// A value's level is its float32 exponent and first three fraction bits. A block keeps its top
// level, and each code counts up to that. All blocks use the same grid, so a change of top moves
// no value that stays in range.
#pragma once

#include "optim/encodings/noise.h"
#include "optimcore/step.h"

namespace optimcore::detail {

template <bool kSquare>
struct Code {
  static constexpr int kDropped = 20;
  /// The code of the top level. Zero is zero.
  static constexpr std::uint32_t kTop = kSquare ? 255 : 127;

  template <class At>
  static OPTIMCORE_DEVICE_INLINE auto load(const At& at, int operand, const std::uint16_t* tops) {
    const auto byte = at.read_bytes(operand);
    const auto code = kSquare ? byte : byte & 0x7FU;
    const auto size = select(code == 0U, code,
                             (code + base(at.template per_block<kStateBlock>(tops))) << kDropped);
    return as_floats(kSquare ? size : size | ((byte << 24) & 0x80000000U));
  }

  template <class At, class Bits>
  static OPTIMCORE_DEVICE_INLINE void store(const At& at, int operand, std::uint16_t* tops,
                                            typename At::V x, const Noise<Bits>& noise) {
    const Bits bits = as_bits(at.without_padding(x));
    // Infinity and NaN are levels like any other, once noise cannot carry a NaN into the sign.
    const Bits size = smaller(kSquare ? bits : bits & 0x7FFFFFFFU, Bits(0x7FC00000U));
    const Bits level = (size + noise.draw(operand, kDropped)) >> kDropped;
    at.template write_blocks<kStateBlock>(
        operand, tops, level, bits, [](Bits own, Bits sign, Bits top) {
          // Below the range a square stays at the least code, as something may be divided by it.
          if (kSquare) return smaller(larger(own, base(top) + 1U) - base(top), own);
          return (larger(own, base(top)) - base(top)) | ((sign >> 24) & 0x80U);
        });
  }

 private:
  template <class Bits>
  static OPTIMCORE_DEVICE_INLINE Bits base(Bits top) {
    return larger(top, Bits(kTop)) - kTop;
  }
};

}  // namespace optimcore::detail
