// Division by a number that is known ahead. A GPU has no instruction for it, and takes 25 in a row.
#pragma once

#include <bit>
#include <cstdint>

#include "core/macros.h"

namespace optimcore::detail {

/// Exact for a divisor from 1, and a dividend from 0, to below 2^31.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(std::uint32_t divisor)
      : shift_(std::bit_width(divisor - 1)),
        multiplier_((std::uint64_t{1} << (31 + shift_)) / divisor + 1) {}

  friend OPTIMCORE_DEVICE_INLINE int operator/(std::uint32_t dividend, Divisor by) {
#ifdef __CUDA_ARCH__
    // Given a 64-bit product, nvcc does all the arithmetic that follows in 64 bits too.
    return static_cast<int>(__umulhi(2 * dividend, by.multiplier_) >> by.shift_);
#else
    return static_cast<int>(std::uint64_t{dividend} * by.multiplier_ >> (31 + by.shift_));
#endif
  }

 private:
  int shift_ = 0;
  std::uint32_t multiplier_ = 0;
};

}  // namespace optimcore::detail
