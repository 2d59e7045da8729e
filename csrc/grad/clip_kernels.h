// Rewriting gradients. The first operand is read, and the second written; without a second, the
// first is changed in place, and only where it has to be.
#pragma once

#include "grad/unit_kernels.h"

namespace optimcore::detail {

template <class At>
OPTIMCORE_DEVICE_INLINE void rewrite(const At& at, typename At::V x) {
  if (at.has(1)) return store(at, 1, x);
  store(at, 0, x);
}

struct Clamp : Kernel {
  static constexpr int kOperands = kPair;

  Scalar limit;

  template <class T>
  OPTIMCORE_DEVICE_INLINE T constants(std::uint32_t /*entry*/) const {
    return static_cast<T>(read(limit));
  }
  template <class At, class T>
  OPTIMCORE_DEVICE_INLINE void operator()(const At& at, T most) const {
    using V = typename At::V;
    const V x = load(at, 0);
    if (!at.has(1) && !any(abs(x) > most)) return;
    rewrite(at, select(x > most, V(most), select(x < -most, V(-most), x)));
  }
};

struct Scale : Kernel {
  static constexpr int kOperands = kPair;

  PerEntry factors;
  bool in_place;

  OPTIMCORE_DEVICE_INLINE bool idle(std::uint32_t entry) const {
    return in_place && factors[entry] == 1;
  }

  template <class T>
  OPTIMCORE_DEVICE_INLINE Factor<T> constants(std::uint32_t entry) const {
    Factor<T> factor{};
    factor.set(factors[entry]);
    return factor;
  }
  template <class At, class Constants>
  OPTIMCORE_DEVICE_INLINE void operator()(const At& at, const Constants& factor) const {
    rewrite(at, factor.times(load(at, 0)));
  }
};

struct ScaleUnits : UnitKernel {
  template <class At, class Constants>
  OPTIMCORE_DEVICE_INLINE void operator()(const At& at, const Constants& c) const {
    using T = typename At::Real;
    const auto factor = c.over(at);
    if (at.has(1) || any(factor != T(1))) rewrite(at, times_kept<T>(load(at, 0), factor));
  }
};

/// What brings each entry's root mean square within a limit.
struct BlockFactors : Decision {
  const TensorEntry<kPair>* entries;
  const double* squares;
  Scalar limit;
  double* factors;

  OPTIMCORE_DEVICE_INLINE void operator()(double /*total*/, std::uint32_t entry) const {
    const double mean = squares[entry] / static_cast<double>(entries[entry].count);
    factors[entry] = clip_factor(sqrt(mean), read(limit));
  }
};

/// Adaptive clipping (Brock et al.): measures the units of a weight and of its gradient.
struct AdaptiveFactors : Kernel {
  using Reducer = SumSquares;
  static constexpr int kOperands = kPair;
  static constexpr int kSums = 2;
  static constexpr int kDepth = 2;

  const Matrix* matrices;
  Scalar clipping;
  double eps;
  PerUnit factors;

  template <class At, class Accumulators>
  OPTIMCORE_DEVICE_INLINE void operator()(const At& at, Nothing /*constants*/,
                                          Accumulators& sums) const {
    const auto p = load(at, 0);
    const auto g = load(at, 1);
    sums[0].add(p);
    sums[1].add(g);
  }

  OPTIMCORE_DEVICE_INLINE auto finisher(std::uint32_t entry) const {
    return [factors = factors, first = matrices[entry].first_unit, share = read(clipping),
            least = eps * eps](std::int64_t unit, const auto& squares) {
      // Comparing squares leaves one root to take, and that only for a unit that is clipped.
      const double limit = share * share * maximum(squares[0], least);
      const bool clips = is_finite(squares[1]) && squares[1] > limit;
      factors.set_factor(first + unit, clips ? sqrt(limit / maximum(squares[1], 1e-12)) : 1);
    };
  }
};

}  // namespace optimcore::detail
