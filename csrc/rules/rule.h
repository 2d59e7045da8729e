// What a rule is made of. A rule is a struct with:
//
//   Options, name        its public hyperparameters, and its name in messages and checkpoints
//   kMoments             the most state tensors that it keeps
//   fields(o, field)     each hyperparameter's name, and its valid range or its choices' names
//   conflict(o)          why a combination of them is invalid, or null (optional)
//   moments(o)           the name of each state tensor that these options need, else null
//   is_square(k)         whether moment k is never negative, which int8 state makes use of
//   Coefficients<T>      what the formula needs, in the precision T that it runs in
//   prepare(c, o, lr, t) fills them in for one tensor's step t (from 1), computing in double
//   update(p, g, s, c)   the formula, on lanes V of weights, gradients and moments
//
// V has the arithmetic and comparison operators, sqrt, abs, multiply_add(a, b, c) and
// select(mask, yes, no).
#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <limits>

#include "optimcore/step.h"

// Marks code that runs where the data is. On the CPU it must be inlined: a copy compiled for one
// instruction set could otherwise be linked into callers that run on another.
#ifdef __CUDACC__
#define OPTIMCORE_KERNEL __device__ __forceinline__
#define OPTIMCORE_UNROLL _Pragma("unroll")
#define OPTIMCORE_NO_UNROLL _Pragma("unroll 1")
#else
#define OPTIMCORE_KERNEL __attribute__((always_inline)) inline
#define OPTIMCORE_UNROLL _Pragma("GCC unroll 16")
#define OPTIMCORE_NO_UNROLL
#endif

namespace optimcore::detail {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
inline constexpr double kLargest = std::numeric_limits<double>::max();

/// A closed interval, and how to say so after "must be".
struct Range {
  double low;
  double high;
  const char* text;
  bool optional = false;
};

inline constexpr Range kNonNegative{0, kLargest, "finite and at least 0"};
inline constexpr Range kPositive{std::numeric_limits<double>::min(), kLargest,
                                 "finite and above 0"};
inline constexpr Range kLimit{0, kInfinity, "at least 0"};
/// Python spells infinity as None.
inline constexpr Range kCap{kPositive.low, kInfinity, "above 0", true};
inline constexpr Range kFraction{0, 1, "between 0 and 1"};
inline constexpr Range kBelowOne{0, 1 - 0x1p-53, "at least 0 and below 1"};

template <class V>
using Moments = std::array<V, kMaxMoments>;
using MomentNames = Moments<const char*>;

// What formulas expect of lanes, for a plain number.
using std::abs;
using std::sqrt;

template <class T>
OPTIMCORE_KERNEL T select(bool condition, T yes, T no) {
  return condition ? yes : no;
}

/// The larger value, or NaN if either is.
template <class V>
OPTIMCORE_KERNEL V maximum(V a, V b) {
  return select(a != a, a, select(a > b, a, b));  // NOLINT(misc-redundant-expression)
}

/// `x + decay * p`; without decay, `x` whatever `p` holds.
template <class V, class T>
OPTIMCORE_KERNEL V add_decay(V x, V p, T decay) {
  return decay != 0 ? multiply_add(V(decay), p, x) : x;
}

/// The running average `beta * average + (1 - beta) * sample`.
template <class T>
struct Average {
  T keep;
  T take;

  OPTIMCORE_KERNEL void set(double beta) {
    keep = beta;
    take = 1 - beta;
  }
  template <class V>
  OPTIMCORE_KERNEL V of(V average, V sample) const {
    return multiply_add(V(keep), average, take * sample);
  }
  template <class V>
  OPTIMCORE_KERNEL V of_square(V average, V sample) const {
    return multiply_add(V(keep), average, take * sample * sample);
  }
};

/// What undoes a running average's bias towards its zero start, after `t` samples.
OPTIMCORE_KERNEL double bias_correction(double beta, std::int64_t t) {
  // By squaring, which is several times quicker than `pow`: every tensor has its own `t`.
  double power = 1;
  for (; t > 0; t /= 2, beta *= beta) power *= t % 2 != 0 ? beta : 1;
  return 1 / (1 - power);
}

}  // namespace optimcore::detail
