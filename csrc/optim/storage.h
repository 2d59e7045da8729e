// Storage policies: how a step's kernels load and store weights and moments.
//
//   FullPrecision   float32 or float64 moments, and a master for every 16-bit weight
//   Compressed      anything else, chosen at run time for each tensor
//   FastPath        CUDA: one common mix of compressed storage, fixed at compile time
//
// `policy.on(at)` gives `weight()`, `moment<kSquare>(k)` and their setters for one vector of
// elements. `set_weight` returns the value that the weight now has.
#pragma once

#include <utility>

#include "backend/dtypes.h"
#include "optim/rules/rule.h"

namespace optimcore::detail {

/// A step's operands. The moments follow these, and then the update. An operand's number also
/// chooses its rounding noise, so changing the numbers changes results.
enum StepOperand : std::uint8_t { kWeight, kGrad, kMaster, kAverage, kMoment };

template <class Rule>
inline constexpr int kUpdate = kMoment + kMomentCount<Rule>;
template <class Rule>
inline constexpr int kStepOperands = kUpdate<Rule> + 1;

/// -1 for a slot that is no operand.
inline int operand_of(const StateSlot& slot) {
  switch (slot.role) {
    case Role::master: return kMaster;
    case Role::average: return kAverage;
    case Role::moment: return kMoment + slot.number;
    default: return -1;
  }
}

/// The weight's full value, whether or not it has a master.
template <class At>
OPTIMCORE_DEVICE_INLINE typename At::V load_any_weight(const At& at) {
  return at.has(kMaster) ? load_weight(at, kWeight, kMaster) : load(at, kWeight);
}

struct FullPrecision {
  static constexpr bool kIsCompressed = false;

  template <class At>
  struct Accessor {
    using V = typename At::V;
    const At& at;

    OPTIMCORE_DEVICE_INLINE V weight() const { return load_weight(at, kWeight, kMaster); }
    OPTIMCORE_DEVICE_INLINE V set_weight(V p) const {
      store_weight(at, kWeight, kMaster, p);
      return p;
    }
    template <bool kSquare>
    OPTIMCORE_DEVICE_INLINE V moment(int k) const {
      return at.read(kMoment + k);
    }
    template <bool kSquare>
    OPTIMCORE_DEVICE_INLINE void set_moment(int k, V x) const {
      at.write(kMoment + k, x);
    }
  };

  template <class At>
  OPTIMCORE_DEVICE_INLINE Accessor<At> on(const At& at) const {
    return {at};
  }
};

template <class At, class Policy>
struct CompressedAccessor {
  using V = typename At::V;
  const At& at;
  const Policy& policy;
  Noise<decltype(as_bits(V()))> noise;

  OPTIMCORE_DEVICE_INLINE V weight() const { return load_any_weight(at); }

  OPTIMCORE_DEVICE_INLINE V set_weight(V p) const {
    if (at.has(kMaster)) return FullPrecision::Accessor<At>{at}.set_weight(p);
    if (at.dtype(kWeight) == DType::bfloat16) {
      p = policy.stochastic ? round_to_bfloat(p, noise, kWeight) : round_to_bfloat(p);
      at.write_bits(kWeight, as_bits(p) >> 16);
    } else if (at.dtype(kWeight) == DType::float16) {
      p = round_to_half(policy.stochastic ? round_to_half(p, noise, kWeight) : p);
      at.write_half(kWeight, p);
    } else {
      at.write(kWeight, p);
    }
    return p;
  }

  template <bool kSquare>
  OPTIMCORE_DEVICE_INLINE V moment(int k) const {
    return dispatch_encoding(policy.encoding(k), [&]<class E>(E) OPTIMCORE_INLINED {
      return E::template load<kSquare>(at, kMoment + k, policy.scales[k]);
    });
  }

  template <bool kSquare>
  OPTIMCORE_DEVICE_INLINE void set_moment(int k, V x) const {
    dispatch_encoding(policy.encoding(k), [&]<class E>(E) OPTIMCORE_INLINED {
      E::template store<kSquare>(at, kMoment + k, policy.scales[k], x, noise);
    });
  }
};

/// Its members describe one parameter of a rule with `kMoments` moments.
template <int kMoments>
struct Compressed {
  static constexpr bool kIsCompressed = true;

  std::array<std::uint16_t*, kMoments> scales;
  /// Strides that give each element's row-major index in the whole tensor, counted from this
  /// shard's first. Null if that is its place in memory.
  const std::int64_t* index_strides;
  std::uint64_t noise_key;
  std::array<Encoding, kMoments> encodings;
  bool stochastic;

  OPTIMCORE_DEVICE_INLINE Encoding encoding(int k) const { return encodings[k]; }

  template <class At>
  OPTIMCORE_DEVICE_INLINE auto on(const At& at) const {
    if constexpr (kIsDouble<At>) {
      return FullPrecision::Accessor<At>{at};
    } else {
      return CompressedAccessor<At, Compressed>{
          at, *this, {noise_key, at.positions(index_strides)}};
    }
  }
};

template <class Rule>
using CompressedFor = Compressed<kMomentCount<Rule>>;

/// The first `kCount` moments. Any other, and any that the options do not need, reads as zeros.
template <class Rule, int kCount = kMomentCount<Rule>, class Accessor>
OPTIMCORE_DEVICE_INLINE auto load_moments(const Accessor& stored) {
  using V = typename Accessor::V;
  const auto moment = [&]<int k>(std::integral_constant<int, k>) OPTIMCORE_INLINED -> V {
    if constexpr (k < kCount) {
      if (stored.at.has(kMoment + k)) return stored.template moment<kIsSquare<Rule, k>>(k);
    }
    return V(0);
  };
  return [&]<int... k>(std::integer_sequence<int, k...>) OPTIMCORE_INLINED {
    return std::array<V, kMomentCount<Rule>>{moment(std::integral_constant<int, k>{})...};
  }(std::make_integer_sequence<int, kMomentCount<Rule>>{});
}

template <class Rule, int kCount = kMomentCount<Rule>, class Accessor, class Moments>
OPTIMCORE_DEVICE_INLINE void store_moments(const Accessor& stored, const Moments& moments) {
  if constexpr (kCount > 0) {
    constexpr int k = kCount - 1;
    store_moments<Rule, k>(stored, moments);
    if (stored.at.has(kMoment + k)) stored.template set_moment<kIsSquare<Rule, k>>(k, moments[k]);
  }
}

/// Moves weight `p` down by `step`, or writes that as its update. Any average then moves a `share`
/// of the way to the new weight. A `tally` takes the step, and the weight as it is stored.
template <class Rule, class Accessor, class V, class T, class... Tally>
OPTIMCORE_DEVICE_INLINE void move_weight(const Accessor& stored, V p, V step, T share,
                                         const Tally&... tally) {
  if ((tally.is_on() || ...)) (tally.add(0, stored.at.without_padding(step)), ...);
  p = p - step;
  if (stored.at.has(kUpdate<Rule>)) {
    store(stored.at, kUpdate<Rule>, V(0) - step);
  } else {
    p = stored.set_weight(p);
  }
  if ((tally.is_on() || ...))
    (tally.add(1, stored.at.without_padding(visible_weight(stored.at, kWeight, p))), ...);
  if (!stored.at.has(kAverage)) return;
  const V average = stored.at.read(kAverage);
  stored.at.write(kAverage, average + share * (p - average));
}

}  // namespace optimcore::detail
