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

#include "backend/scalars.h"
#include "optimcore/step.h"

namespace optimcore::detail {

template <class V>
using Moments = std::array<V, kMaxMoments>;
using MomentNames = Moments<const char*>;

/// `x + decay * p`; without decay, `x` whatever `p` holds.
template <class V, class T>
OPTIMCORE_DEVICE_INLINE V add_decay(V x, V p, T decay) {
  return decay != 0 ? multiply_add(V(decay), p, x) : x;
}

/// The running average `beta * average + (1 - beta) * sample`.
template <class T>
struct Average {
  T keep;
  T take;

  OPTIMCORE_DEVICE_INLINE void set(double beta) {
    keep = beta;
    take = 1 - beta;
  }
  template <class V>
  OPTIMCORE_DEVICE_INLINE V of(V average, V sample) const {
    return multiply_add(V(keep), average, take * sample);
  }
  template <class V>
  OPTIMCORE_DEVICE_INLINE V of_square(V average, V sample) const {
    return multiply_add(V(keep), average, take * sample * sample);
  }
};

/// What undoes a running average's bias towards its zero start, after `t` samples.
OPTIMCORE_DEVICE_INLINE double bias_correction(double beta, std::int64_t t) {
  // By squaring, which is several times quicker than `pow`: every tensor has its own `t`.
  double power = 1;
  for (; t > 0; t /= 2, beta *= beta) power *= t % 2 != 0 ? beta : 1;
  return 1 / (1 - power);
}

}  // namespace optimcore::detail
