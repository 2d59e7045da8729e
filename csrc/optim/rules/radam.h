// RAdam (Liu et al.): Adam with a rectified step size.
#pragma once

#include "optim/rules/adam.h"

namespace optimcore::detail {

struct RAdam : RuleDefaults {
  using Options = WithOptax<RAdamOptions>;
  static constexpr const char* name = "RAdam";

  static void fields(const Options& o, auto&& field) {
    field("betas", o.betas, kBelowOne);
    field("eps", o.eps, kNonNegative);
    field("weight_decay", o.weight_decay, kNonNegative);
    field("decoupled_weight_decay", o.decoupled_weight_decay);
  }

  static constexpr auto moments(const Options& /*o*/) { return kAdamMoments; }

  template <class T>
  struct Coefficients {
    AdamMoments<T> adam;
    OptaxAdam<T> optax;
    WeightDecay<T> decay;
    bool adaptive;  ///< Whether `v` has seen enough gradients to divide by.
  };

  template <class T>
  static OPTIMCORE_DEVICE_INLINE void prepare(Coefficients<T>& c, const Options& o, double lr,
                                              std::int64_t t) {
    const double limit = 2 / (1 - o.betas[1]) - 1;
    const double rho = limit - 2 * static_cast<double>(t) * (bias_correction(o.betas[1], t) - 1);
    const double r_squared = (rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho);
    c.adaptive = o.optax.is_on ? rho >= o.optax.threshold : rho > 5;
    const double rectified = c.adaptive ? lr * ::sqrt(r_squared) : lr;
    c.adam.set(o, t, rectified);
    c.optax.set(c.adam, o, t, rectified);
    // PyTorch adds it before v's bias is corrected.
    if (!o.optax.is_on) c.adam.eps *= c.adam.root_v_correction;
    c.decay.set(o, lr);
  }

  template <class V, class T>
  static OPTIMCORE_DEVICE_INLINE V update(V p, V g, auto& state, const Coefficients<T>& c) {
    auto& [m, v] = state;
    g = c.decay.add_to_gradient(g, p);
    c.adam.advance(m, v, g);
    const V step = c.adaptive ? c.optax.step(c.adam, m, v, g) : c.optax.m_hat(c.adam, m, g);
    return c.decay.add_to_step(step, p);
  }
};

}  // namespace optimcore::detail
