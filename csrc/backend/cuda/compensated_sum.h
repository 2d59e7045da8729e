// Sums that are nearly as accurate as in double, from float32 arithmetic. Consumer GPUs do float64
// at 1/64 of float32's rate. A plain float32 sum would be cheaper still, but its rounding would
// make results depend on a tensor's layout and on how it is sharded.
#pragma once

#include "backend/reducers.h"

namespace optimcore::detail::cuda {

/// A float32 sum between these has lost nothing that matters to underflow, and is far from
/// overflow.
inline constexpr float kLeastFloatSum = 0x1p-100F, kLargestFloatSum = 0x1p100F;

/// One thread's running total of a `Sum`, `SumSquares` or `SumAbs`.
///
/// Terms are added to a float32 that starts at an *anchor*: 1.5 times a power of two, and larger
/// than all of them together. Its exponent then never changes, so each addition's rounding error
/// can be recovered, and goes into a second float32. Terms too near the ends of float32's range for
/// that, and any that are not finite, are added in double.
template <class Reducer>
class CompensatedSum {
 public:
  template <int N>
  OPTIMCORE_DEVICE_INLINE void add(const float (&x)[N]) {
    float size = 0;
    OPTIMCORE_UNROLL
    for (int i = 0; i < N; ++i) size = Reducer::absorb(size, abs(x[i]));
    const float needed = size + abs(held());
    const bool fits = needed < kRoom * power_of(high_);
    if (!fits) {
      const bool is_in_range = needed >= kLeastFloatSum && needed <= kLargestFloatSum;
      if (!is_in_range) return add_unless_zeros(x);
      move_anchor(needed);
    }
    OPTIMCORE_UNROLL
    for (int i = 0; i < N; ++i) take<Reducer>(x[i]);
  }

  OPTIMCORE_DEVICE_INLINE void add_in_double(double x) { wide_ = Reducer::absorb(wide_, x); }

  OPTIMCORE_DEVICE_INLINE double total() const { return wide_ + held() + low_; }

 private:
  /// How far the sum may stray from its anchor, as a share of the power of two.
  static constexpr float kRoom = 0.25F;
  /// A new anchor leaves room for 8 to 16 times the terms so far. More would cost accuracy.
  static constexpr float kHeadroom = 64;

  static OPTIMCORE_DEVICE_INLINE float with_fraction(float x, std::uint32_t fraction) {
    const auto exponent = __builtin_bit_cast(std::uint32_t, x) & 0x7F800000U;
    return __builtin_bit_cast(float, exponent | fraction);
  }
  static OPTIMCORE_DEVICE_INLINE float power_of(float x) { return with_fraction(x, 0); }
  static OPTIMCORE_DEVICE_INLINE float anchor_of(float x) { return with_fraction(x, 1U << 22); }

  OPTIMCORE_DEVICE_INLINE float held() const { return high_ - anchor_of(high_); }

  template <class R>
  OPTIMCORE_DEVICE_INLINE void take(float x) {
    const float next = R::absorb(high_, x);
    low_ += R::absorb(high_ - next, x);
    high_ = next;
  }

  OPTIMCORE_DEVICE_INLINE void move_anchor(float needed) {
    const float before = held();
    high_ = anchor_of(kHeadroom * needed);
    take<Sum>(before);
  }

  template <int N>
  OPTIMCORE_DEVICE_INLINE void add_unless_zeros(const float (&x)[N]) {
    bool are_zeros = true;
    OPTIMCORE_UNROLL
    for (int i = 0; i < N; ++i) are_zeros &= x[i] == 0;
    if (are_zeros) return;
    OPTIMCORE_UNROLL
    for (int i = 0; i < N; ++i) add_in_double(x[i]);
  }

  float high_ = anchor_of(0), low_ = 0;
  double wide_ = 0;
};

}  // namespace optimcore::detail::cuda
