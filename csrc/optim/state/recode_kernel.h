// The kernel behind `recode`.
#pragma once

#include "backend/kernel.h"
#include "optim/state/encodings/encoding.h"

namespace optimcore::detail {

/// Copies the second operand to the first. Each is int8 if it has scales, and else floating.
struct Recode : Kernel {
  static constexpr int kOperands = kPair;
  static constexpr int kDepth = 1;
  static constexpr Specialize kSpecialize = Specialize::bfloat16;

  std::uint16_t* target_scales;
  const std::uint16_t* source_scales;
  bool square;

  template <class At>
  OPTIMCORE_DEVICE_INLINE void operator()(const At& at, Nothing /*constants*/) const {
    if constexpr (!kIsDouble<At>) square ? copy<true>(at) : copy<false>(at);
  }

 private:
  /// In place of noise, this rounds to nearest.
  struct Midpoint {
    template <class Bits>
    OPTIMCORE_DEVICE_INLINE std::uint32_t draw(Bits /*value*/, int /*operand*/, int bits) const {
      return 1U << (bits - 1);
    }
  };

  template <bool kSquare, class At>
  OPTIMCORE_DEVICE_INLINE void copy(const At& at) const {
    const auto x = source_scales != nullptr ? BlockInt8Encoding::load<kSquare>(at, 1, source_scales)
                                            : load(at, 1);
    if (target_scales == nullptr) return store(at, 0, x);
    BlockInt8Encoding::store<kSquare>(at, 0, target_scales, x, Midpoint{});
  }
};

}  // namespace optimcore::detail
