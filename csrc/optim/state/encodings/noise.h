// Counter-based noise for stochastic rounding. It has no state, so any thread can draw any of it.
#pragma once

#include "backend/load_store.h"

namespace optimcore::detail {

/// A bijection in which every bit of the input reaches every bit of the result.
OPTIMCORE_DEVICE_INLINE std::uint64_t scramble(std::uint64_t x) {
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9U;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EBU;
  return x ^ (x >> 31);
}

/// `Noise` adds a key's low half to each index. So adding a part's `first_index` there gives that
/// part the noise of its place in the whole tensor.
OPTIMCORE_DEVICE_INLINE std::uint64_t with_first_index(std::uint64_t key,
                                                       std::uint32_t first_index) {
  return (key >> 32 << 32) | static_cast<std::uint32_t>(key + first_index);
}

/// The key for one step. It does not depend on the parameter, so copies of a weight round alike
/// wherever they are listed. `first_index` is that of a shard's first element.
OPTIMCORE_DEVICE_INLINE std::uint64_t noise_key(std::uint64_t seed, std::uint64_t step,
                                                std::uint32_t first_index) {
  return with_first_index(scramble(scramble(seed + 0x9E3779B97F4A7C15U) + step), first_index);
}

/// The noise of some elements in one step. Under a random key each draw is exactly uniform.
template <class Bits>
class Noise {
 public:
  OPTIMCORE_DEVICE_INLINE Noise(std::uint64_t key, Bits index) {
    const Bits x = (index + static_cast<std::uint32_t>(key)) * 0x9E3779B1U;
    bits_ = x ^ (x >> 15) ^ static_cast<std::uint32_t>(key >> 32);
  }

  /// A number below 2 to the `count`, for rounding the bits `value` of an `operand`. Those offset
  /// it, so that tensors share noise only where their values are equal. Other forms of this hash
  /// have made the int8 kernels spill registers, and 10% slower.
  OPTIMCORE_DEVICE_INLINE Bits draw(Bits value, int operand, int count) const {
    return (bits_ + value) * (0xC2B2AE35U + 0x4F1BBCDCU * operand) >> (32 - count);
  }

 private:
  Bits bits_;
};

/// One of the two bfloat16 values around `x`, such that their mean is `x`.
template <class V, class Rounding>
OPTIMCORE_DEVICE_INLINE V round_to_bfloat(V x, const Rounding& noise, int operand) {
  const auto bits = roundable_bits(x);
  return as_floats((bits + noise.draw(bits, operand, 16)) & 0xFFFF0000U);
}

/// The same for float16.
template <class V, class Rounding>
OPTIMCORE_DEVICE_INLINE V round_to_half(V x, const Rounding& noise, int operand) {
  // Subnormal values are lifted among the least normal ones, which have the same spacing.
  const V lift = select(abs(x) < 0x1p-14F, V(0x1p-14F), V(0));
  const auto bits = roundable_bits(abs(x) + lift);
  const V size = as_floats((bits + noise.draw(bits, operand, 13)) & 0xFFFFE000U);
  return as_floats(as_bits(size - lift) | (as_bits(x) & 0x80000000U));
}

}  // namespace optimcore::detail
