// NAdam (Dozat): Adam with Nesterov momentum that warms up, in PyTorch's form.
#pragma once

#include "optim/rules/adam.h"

namespace optimcore::detail {

struct NAdam : RuleDefaults {
  using Options = NAdamOptions;
  static constexpr const char* name = "NAdam";

  static void fields(const Options& o, auto&& field) {
    field("betas", o.betas, kBelowOne);
    field("eps", o.eps, kNonNegative);
    field("weight_decay", o.weight_decay, kNonNegative);
    field("momentum_decay", o.momentum_decay, kNonNegative);
    field("decoupled_weight_decay", o.decoupled_weight_decay);
  }

  static constexpr auto moments(const Options& /*o*/) { return kAdamMoments; }
  static constexpr auto statistics(const Options& /*o*/) {
    return std::array{SlotSpec{.name = "mu_product", .initial = 1, .shape = scalar_shape}};
  }

  template <class T>
  struct Coefficients {
    AdamMoments<T> adam;
    WeightDecay<T> decay;
    T of_gradient, of_moment;
  };

  template <class T>
  static OPTIMCORE_DEVICE_INLINE void prepare(Coefficients<T>& c, const Options& o, double lr,
                                              std::int64_t t, double* const* statistics) {
    const auto mu = [&](std::int64_t step) {
      return o.betas[0] * (1 - 0.5 * ::pow(0.96, static_cast<double>(step) * o.momentum_decay));
    };
    const double mu_now = mu(t);
    const double mu_next = mu(t + 1);
    double& mu_product = *statistics[0];
    mu_product = (t == 1 && mu_product == 0 ? 1 : mu_product) * mu_now;
    c.adam.set(o, t, lr);
    c.decay.set(o, lr);
    c.of_gradient = lr * (1 - mu_now) / (1 - mu_product);
    c.of_moment = lr * mu_next / (1 - mu_product * mu_next);
  }

  template <class V, class T>
  static OPTIMCORE_DEVICE_INLINE V update(V p, V g, auto& state, const Coefficients<T>& c) {
    auto& [m, v] = state;
    g = c.decay.add_to_gradient(g, p);
    c.adam.advance(m, v, g);
    const V look_ahead = multiply_add(V(c.of_moment), m, c.of_gradient * g);
    return c.decay.add_to_step(look_ahead / c.adam.denominator(v), p);
  }
};

}  // namespace optimcore::detail
