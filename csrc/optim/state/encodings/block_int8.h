// Block-quantised int8 state, as docs/checkpoints.md describes it.
//
// A value's level is its float32 exponent and first three fraction bits. A block's scale is its top
// level, and each code counts up to that. All blocks use the same grid, so a change of scale moves
// no value that stays in range.
#pragma once

#include "optim/state/encodings/noise.h"
#include "optimcore/step.h"

namespace optimcore::detail {

struct BlockInt8Encoding {
  static constexpr DType kDType = DType::int8;
  static constexpr DType kScaleDType = DType::int16;
  static constexpr int kBlock = kStateBlock;

  /// Dequantises.
  template <bool kSquare, class At>
  static OPTIMCORE_DEVICE_INLINE auto load(const At& at, int operand, const std::uint16_t* scales) {
    const auto byte = at.read_bytes(operand);
    const auto code = kSquare ? byte : byte & 0x7FU;
    const auto level = code + base<kSquare>(at.template per_block<kBlock>(scales));
    const auto size = select(code == 0U, code, level << kDropped);
    return as_floats(kSquare ? size : size | ((byte << 24) & 0x80000000U));
  }

  /// Quantises.
  template <bool kSquare, class At, class Rounding>
  static OPTIMCORE_DEVICE_INLINE void store(const At& at, int operand, std::uint16_t* scales,
                                            typename At::V x, const Rounding& noise) {
    using Bits = decltype(as_bits(x));
    const Bits bits = as_bits(at.without_padding(x));
    // Infinity and NaN are levels like any other, once noise cannot carry a NaN into the sign.
    const Bits size = smaller(kSquare ? bits : bits & 0x7FFFFFFFU, Bits(0x7FC00000U));
    const Bits level = (size + noise.draw(size, operand, kDropped)) >> kDropped;
    const auto encode = [](Bits own, Bits sign, Bits top) {
      const Bits zero = base<kSquare>(top);
      // Below the range a square stays at the least code, as something may be divided by it.
      if (kSquare) return smaller(larger(own, zero + 1U) - zero, own);
      return (larger(own, zero) - zero) | ((sign >> 24) & 0x80U);
    };
    at.template write_blocks<kBlock>(operand, scales, level, bits, encode);
  }

 private:
  /// The fraction bits that a level lacks.
  static constexpr int kDropped = 20;

  /// The level that codes count from.
  template <bool kSquare, class Bits>
  static OPTIMCORE_DEVICE_INLINE Bits base(Bits top) {
    constexpr std::uint32_t kTopCode = kSquare ? 255 : 127;
    return larger(top, Bits(kTopCode)) - kTopCode;
  }
};

}  // namespace optimcore::detail
