// LAMB (You et al., "Large batch optimization for deep learning").
#pragma once

#include "optim/rules/adam.h"
#include "optim/rules/trust.h"

namespace optimcore::detail {

struct LAMB : RuleDefaults {
  using Options = WithOptax<LAMBOptions>;
  static constexpr const char* name = "LAMB";

  static void fields(const Options& o, auto&& field) {
    field("betas", o.betas, kBelowOne);
    field("eps", o.eps, kNonNegative);
    field("weight_decay", o.weight_decay, kNonNegative);
    field("max_trust_ratio", o.max_trust_ratio, kCap);
    field("adapt", o.adapt, kAdaptNames);
    field("use_adam", o.use_adam);
  }

  static constexpr auto moments(const Options& o) {
    return std::array{SlotSpec{"exp_avg"}, SlotSpec{.name = "exp_avg_sq",
                                                    .square = true,
                                                    .used_if = o.use_adam,
                                                    .is_bias_corrected = true}};
  }

  template <class T>
  struct Coefficients {
    AdamMoments<T> adam;
    T lr, decay, eps_root;
    bool use_adam;
  };

  template <class T>
  static OPTIMCORE_DEVICE_INLINE void prepare(Coefficients<T>& c, const Options& o, double lr,
                                              std::int64_t t) {
    c.adam.set(o, t, 1);
    c.lr = lr;
    c.eps_root = o.optax.eps_root / bias_correction(o.betas[1], t);
    c.decay = o.weight_decay;
    c.use_adam = o.use_adam;
  }

  template <class V, class T>
  static OPTIMCORE_DEVICE_INLINE void advance(V g, auto& state, const Coefficients<T>& c) {
    c.adam.advance(state[0], state[1], g);
  }

  template <class V, class T>
  static OPTIMCORE_DEVICE_INLINE V direction(V p, V /*g*/, const auto& state,
                                             const Coefficients<T>& c) {
    const V u = c.use_adam ? c.adam.step(state[0], state[1] + c.eps_root) : c.adam.m_hat(state[0]);
    return add_decay(u, p, c.decay);
  }

  static OPTIMCORE_DEVICE_INLINE double ratio(const Options& o, double /*lr*/, double weight,
                                              double size) {
    if (!adapts(o) || weight == 0 || size == 0) return 1;
    return weight / size > o.max_trust_ratio ? o.max_trust_ratio : weight / size;
  }

  template <class V, class T>
  static OPTIMCORE_DEVICE_INLINE V finish(V /*p*/, V u, auto& /*state*/, const Coefficients<T>& c,
                                          T ratio) {
    return c.lr * ratio * u;
  }
};

}  // namespace optimcore::detail
