// The ways in which a step keeps weights and moments. Each is made for one access, and has
// `weight()`, `moment<kSquare>(k)` and their setters. `set_weight` returns what the weight now is.
#pragma once

#include "backend/dtypes.h"
#include "optim/encodings/block_int8.h"

namespace optimcore::detail {

enum StepOperand : std::uint8_t { kWeight, kGrad, kMaster, kAverage, kMoment };
inline constexpr int kStepOperands = kMoment + kMaxMoments;

/// Moments in full precision, and a master for every 16-bit weight.
struct FullPrecision {
  static constexpr bool kIsPlain = true;

  template <class At>
  struct Keeper {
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
  OPTIMCORE_DEVICE_INLINE Keeper<At> on(const At& at) const {
    return {at};
  }
};

/// Any of the ways, chosen at run time. This is what it needs for one parameter.
struct Compressed {
  static constexpr bool kIsPlain = false;

  std::array<std::uint16_t*, kMaxMoments> scales;
  const std::int64_t* logical;  ///< A walk whose offsets are logical indices. Null if row-major.
  std::uint64_t key;
  bool stochastic;

  template <class At>
  struct Keeper {
    using V = typename At::V;
    const At& at;
    const Compressed& how;
    Noise<decltype(as_bits(V()))> noise;

    OPTIMCORE_DEVICE_INLINE V weight() const {
      return at.has(kMaster) ? load_weight(at, kWeight, kMaster) : load(at, kWeight);
    }

    OPTIMCORE_DEVICE_INLINE V set_weight(V p) const {
      if (at.has(kMaster)) return FullPrecision::Keeper<At>{at}.set_weight(p);
      if (at.dtype(kWeight) == DType::bfloat16) {
        p = how.stochastic ? round_to_bfloat(p, noise, kWeight) : round_to_bfloat(p);
        at.write_bits(kWeight, as_bits(p) >> 16);
      } else if (at.dtype(kWeight) == DType::float16) {
        p = round_to_half(how.stochastic ? round_to_half(p, noise, kWeight) : p);
        at.write_half(kWeight, p);
      } else {
        at.write(kWeight, p);
      }
      return p;
    }

    template <bool kSquare>
    OPTIMCORE_DEVICE_INLINE V moment(int k) const {
      const int operand = kMoment + k;
      if (at.dtype(operand) == DType::int8) return Code<kSquare>::load(at, operand, how.scales[k]);
      return at.dtype(operand) == DType::bfloat16 ? as_floats(at.read_bits(operand) << 16)
                                                  : at.read(operand);
    }

    template <bool kSquare>
    OPTIMCORE_DEVICE_INLINE void set_moment(int k, V x) const {
      const int operand = kMoment + k;
      if (at.dtype(operand) == DType::int8)
        return Code<kSquare>::store(at, operand, how.scales[k], x, noise);
      if (at.dtype(operand) == DType::float32) return at.write(operand, x);
      at.write_bits(operand, as_bits(round_to_bfloat(x, noise, operand)) >> 16);
    }
  };

  template <class At>
  OPTIMCORE_DEVICE_INLINE auto on(const At& at) const {
    if constexpr (kIsDouble<At>) {
      return FullPrecision::Keeper<At>{at};
    } else {
      return Keeper<At>{at, *this, {key, at.positions(logical)}};
    }
  }
};

/// CUDA: narrow keeping in its usual form, fixed at compile time, which makes it nearly twice as
/// fast. Weights and gradients are bfloat16 and row-major, and there is no master.
template <DType kState>
struct Lean : Compressed {
  static constexpr int kWidth = 8;

  template <class Rule>
  struct DTypes : detail::DTypes<DType::bfloat16> {
    static constexpr int kMoments = Rule::kMoments > 1 && Rule::is_square(1) ? 2 : 1;

    static constexpr DType dtype(int operand, DType /*stored*/) {
      return operand >= kMoment ? kState : DType::bfloat16;
    }
    static constexpr bool has(int operand, bool stored) {
      return operand == kAverage ? stored : operand != kMaster && operand < kMoment + kMoments;
    }
  };

  template <class Rule>
  static bool suits(const TensorEntry<kStepOperands>& entry, bool row_major) {
    bool suits = row_major && entry.dense && entry.count % kWidth == 0;
    for (int k = 0; k < kStepOperands; ++k) {
      const bool present = entry.data[k] != nullptr;
      suits = suits && DTypes<Rule>::has(k, present) == present &&
              reinterpret_cast<std::uintptr_t>(entry.data[k]) % 16 == 0 &&
              (!present || k == kAverage || DTypes<Rule>::dtype(k, {}) == entry.dtype[k]);
    }
    return suits;
  }

  template <class At>
  OPTIMCORE_DEVICE_INLINE Keeper<At> on(const At& at) const {
    return {at, *this, {key, at.positions(nullptr)}};
  }
};

/// The first `kCount` moments. Any that the options do not need read as zeros.
template <class Rule, int kCount = Rule::kMoments, class Keeper>
OPTIMCORE_DEVICE_INLINE Moments<typename Keeper::V> load_moments(const Keeper& kept) {
  static_assert(kMaxMoments == 3);
  using V = typename Keeper::V;
  const auto moment = [&]<int k>(std::integral_constant<int, k>) -> V {
    if constexpr (k < kCount) {
      if (kept.at.has(kMoment + k)) return kept.template moment<Rule::is_square(k)>(k);
    }
    return V(0);
  };
  return {moment(std::integral_constant<int, 0>{}), moment(std::integral_constant<int, 1>{}),
          moment(std::integral_constant<int, 2>{})};
}

template <class Rule, int kCount = Rule::kMoments, class Keeper>
OPTIMCORE_DEVICE_INLINE void store_moments(const Keeper& kept,
                                           const Moments<typename Keeper::V>& moments) {
  if constexpr (kCount > 0) {
    constexpr int k = kCount - 1;
    store_moments<Rule, k>(kept, moments);
    if (kept.at.has(kMoment + k)) kept.template set_moment<Rule::is_square(k)>(k, moments[k]);
  }
}

/// Stores a new weight, and moves its average, if it has one, a `share` of the way there.
template <class Keeper, class V, class T>
OPTIMCORE_DEVICE_INLINE void move_weight(const Keeper& kept, V p, T share) {
  p = kept.set_weight(p);
  if (!kept.at.has(kAverage)) return;
  const V average = kept.at.read(kAverage);
  kept.at.write(kAverage, average + share * (p - average));
}

}  // namespace optimcore::detail
