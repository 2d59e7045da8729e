// Lion (Chen et al., "Symbolic discovery of optimization algorithms").
#pragma once

#include "optim/rules/rule.h"

namespace optimcore::detail {

struct Lion {
  using Options = LionOptions;
  static constexpr const char* name = "Lion";
  static constexpr int kMoments = 1;

  static void fields(Options& o, auto&& field) {
    field("lr", o.lr, kNonNegative);
    field("betas", o.betas, kFraction);
    field("weight_decay", o.weight_decay, kNonNegative);
    field("maximize", o.maximize);
  }

  static MomentNames moments(const Options& /*o*/) { return {"exp_avg"}; }
  static constexpr bool is_square(int /*k*/) { return false; }

  template <class T>
  struct Coefficients {
    Average<T> look, keep;
    T lr, decay;
  };

  template <class T>
  static OPTIMCORE_DEVICE_INLINE void prepare(Coefficients<T>& c, const Options& o, double lr,
                                              std::int64_t /*t*/) {
    c.look.set(o.betas[0]);
    c.keep.set(o.betas[1]);
    c.lr = lr;
    c.decay = o.weight_decay;
  }

  template <class V, class T>
  static OPTIMCORE_DEVICE_INLINE void update(V& p, V g, Moments<V>& state,
                                             const Coefficients<T>& c) {
    const V mix = c.look.of(state[0], g);
    const V sign = select(mix > T(0), V(1), select(mix < T(0), V(-1), mix));  // Keeps 0 and NaN.
    p = p - c.lr * add_decay(sign, p, c.decay);
    state[0] = c.keep.of(state[0], g);
  }
};

}  // namespace optimcore::detail
