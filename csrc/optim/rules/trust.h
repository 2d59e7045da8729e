// Rules that scale each tensor's step by a ratio of two of its norms. They take two passes, and
// in place of `update` they have:
//
//   advance(g, s, c)              moves the moments in the first pass (optional)
//   direction(p, g, s, c)         what is measured beside the weight
//   ratio(o, lr, weight, size)    the ratio, from the norms of the weight and of the direction
//   finish(p, u, s, c, ratio)     the second pass: what to subtract, along direction u
//
// A rule with `advance` gets no gradient in the second pass, and its moments are then read-only.
// One without gets no moments in the first.
#pragma once

#include "optim/rules/rule.h"

namespace optimcore::detail {

inline constexpr std::array kAdaptNames = {"always", "decayed", "never"};

template <class Options>
OPTIMCORE_DEVICE_INLINE bool adapts(const Options& o) {
  return o.adapt == Adapt::always || (o.adapt == Adapt::decayed && o.weight_decay != 0);
}

}  // namespace optimcore::detail
