// RAdam (Liu et al.): Adam with a rectified step size, in PyTorch's form.
#pragma once

#include "optim/rules/adam.h"

namespace optimcore::detail {

struct RAdam : RuleDefaults {
  using Options = RAdamOptions;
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
    WeightDecay<T> decay;
    bool adaptive;  ///< Whether `v` has seen enough gradients to divide by.
  };

  template <class T>
  static OPTIMCORE_DEVICE_INLINE void prepare(Coefficients<T>& c, const Options& o, double lr,
                                              std::int64_t t) {
    const double limit = 2 / (1 - o.betas[1]) - 1;
    const double rho = limit - 2 * static_cast<double>(t) * (bias_correction(o.betas[1], t) - 1);
    const double r_squared = (rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho);
    c.adaptive = rho > 5;
    c.adam.set(o, t, c.adaptive ? lr * ::sqrt(r_squared) : lr);
    c.adam.eps *= c.adam.root_v_correction;  // It is added before v's bias is corrected.
    c.decay.set(o, lr);
  }

  template <class V, class T>
  static OPTIMCORE_DEVICE_INLINE V update(V p, V g, auto& state, const Coefficients<T>& c) {
    auto& [m, v] = state;
    c.adam.advance(m, v, c.decay.add_to_gradient(g, p));
    return c.decay.add_to_step(c.adaptive ? c.adam.step(m, v) : c.adam.m_hat(m), p);
  }
};

}  // namespace optimcore::detail
