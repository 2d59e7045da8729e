// LAMB (You et al., "Large batch optimization for deep learning").
#pragma once

#include "optim/rules/adam.h"
#include "optim/rules/trust.h"

namespace optimcore::detail {

struct LAMB {
  using Options = LAMBOptions;
  static constexpr const char* name = "LAMB";
  static constexpr int kMoments = 2;

  static void fields(Options& o, auto&& field) {
    field("lr", o.lr, kNonNegative);
    field("betas", o.betas, kBelowOne);
    field("eps", o.eps, kNonNegative);
    field("weight_decay", o.weight_decay, kNonNegative);
    field("max_trust_ratio", o.max_trust_ratio, kCap);
    field("adapt", o.adapt, kAdaptNames);
    field("use_adam", o.use_adam);
    field("maximize", o.maximize);
  }

  static MomentNames moments(const Options& o) {
    return {"exp_avg", o.use_adam ? "exp_avg_sq" : nullptr};
  }

  static constexpr bool is_square(int k) { return k > 0; }

  template <class T>
  struct Coefficients {
    AdamMoments<T> adam;
    T lr, decay;
    bool use_adam;
  };

  template <class T>
  static OPTIMCORE_DEVICE_INLINE void prepare(Coefficients<T>& c, const Options& o, double lr,
                                              std::int64_t t) {
    c.adam.set(o, t, 1);
    c.lr = lr;
    c.decay = o.weight_decay;
    c.use_adam = o.use_adam;
  }

  template <class V, class T>
  static OPTIMCORE_DEVICE_INLINE void advance(V g, Moments<V>& state, const Coefficients<T>& c) {
    c.adam.advance(state[0], state[1], g);
  }

  template <class V, class T>
  static OPTIMCORE_DEVICE_INLINE V direction(V p, V /*g*/, const Moments<V>& state,
                                             const Coefficients<T>& c) {
    const V u = c.use_adam ? c.adam.quotient(state[0], state[1]) : c.adam.mean(state[0]);
    return add_decay(u, p, c.decay);
  }

  static OPTIMCORE_DEVICE_INLINE double ratio(const Options& o, double /*lr*/, double weight,
                                              double size) {
    if (!adapts(o) || weight == 0 || size == 0) return 1;
    return weight / size > o.max_trust_ratio ? o.max_trust_ratio : weight / size;
  }

  template <class V, class T>
  static OPTIMCORE_DEVICE_INLINE void finish(V& p, V u, Moments<V>& /*state*/,
                                             const Coefficients<T>& c, T ratio) {
    p = p - c.lr * ratio * u;
  }
};

}  // namespace optimcore::detail
