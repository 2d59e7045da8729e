// Adam (Kingma and Ba), and AMSGrad (Reddi et al.).
#pragma once

#include "optim/rules/rule.h"

namespace optimcore::detail {

inline constexpr std::array kAdamMoments = {SlotSpec{"exp_avg"},
                                            SlotSpec{.name = "exp_avg_sq", .square = true}};

/// Algorithm 1 of the paper, which Adam's relatives build on.
template <class T>
struct AdamMoments {
  MovingAverage<T> beta1, beta2;
  T m_correction;       ///< lr / (1 - β1^t)
  T root_v_correction;  ///< √(1 / (1 - β2^t))
  T eps;

  template <class Options>
  OPTIMCORE_DEVICE_INLINE void set(const Options& o, std::int64_t t, double lr) {
    beta1.set(o.betas[0]);
    beta2.set(o.betas[1]);
    m_correction = lr * bias_correction(o.betas[0], t);
    root_v_correction = ::sqrt(bias_correction(o.betas[1], t));
    eps = o.eps;
  }

  template <class V>
  OPTIMCORE_DEVICE_INLINE void advance(V& m, V& v, V g) const {
    m = beta1.of(m, g);         // m = β1 m + (1 - β1) g
    v = beta2.of_square(v, g);  // v = β2 v + (1 - β2) g²
  }
  /// lr m̂
  template <class V>
  OPTIMCORE_DEVICE_INLINE V m_hat(V m) const {
    return m_correction * m;
  }
  /// √v̂ + ε
  template <class V>
  OPTIMCORE_DEVICE_INLINE V denominator(V v) const {
    return multiply_add(sqrt(v), V(root_v_correction), V(eps));
  }
  /// lr m̂ / (√v̂ + ε)
  template <class V>
  OPTIMCORE_DEVICE_INLINE V step(V m, V v) const {
    return m_hat(m) / denominator(v);
  }
};

/// What optax adds to that: Nesterov momentum (Dozat), and a second ε under the root.
template <class T>
struct OptaxAdam {
  T g_correction;  ///< lr (1 - β1) / (1 - β1^t), with Nesterov momentum.
  T eps_root;      ///< As it is added to v, whose bias is not corrected yet.
  bool is_used;

  /// After `adam.set`, which this amends.
  template <class Options>
  OPTIMCORE_DEVICE_INLINE void set(AdamMoments<T>& adam, const Options& o, std::int64_t t,
                                   double lr) {
    is_used = o.optax.nesterov || o.optax.eps_root != 0;
    g_correction = eps_root = 0;
    if (!is_used) return;
    eps_root = o.optax.eps_root / bias_correction(o.betas[1], t);
    if (!o.optax.nesterov) return;
    g_correction = lr * (1 - o.betas[0]) * bias_correction(o.betas[0], t);
    adam.m_correction = lr * o.betas[0] * bias_correction(o.betas[0], t + 1);
  }

  template <class V>
  OPTIMCORE_DEVICE_INLINE V m_hat(const AdamMoments<T>& adam, V m, V g) const {
    return is_used ? multiply_add(V(g_correction), g, adam.m_hat(m)) : adam.m_hat(m);
  }
  template <class V>
  OPTIMCORE_DEVICE_INLINE V step(const AdamMoments<T>& adam, V m, V v, V g) const {
    if (!is_used) return adam.step(m, v);
    return m_hat(adam, m, g) / adam.denominator(v + eps_root);
  }
};

/// Weight decay is added to the gradient, or if `kDecoupled` to the step.
template <class PublicOptions, bool kDecoupled>
struct AdamRule : RuleDefaults {
  using Options = WithOptax<PublicOptions>;

  static void fields(const Options& o, auto&& field) {
    field("betas", o.betas, kBelowOne);
    field("eps", o.eps, kNonNegative);
    field("weight_decay", o.weight_decay, kNonNegative);
    field("amsgrad", o.amsgrad);
  }

  // AMSGrad would keep the peaks of int8's rounding noise, and so take ever smaller steps.
  static constexpr auto moments(const Options& o) {
    const StateDType coarsest = o.amsgrad ? StateDType::bfloat16 : StateDType::int8;
    return std::array{kAdamMoments[0],
                      SlotSpec{.name = "exp_avg_sq", .square = true, .coarsest = coarsest},
                      SlotSpec{.name = "max_exp_avg_sq",
                               .square = true,
                               .used_if = o.amsgrad,
                               .coarsest = StateDType::bfloat16}};
  }

  template <class T>
  struct Coefficients {
    AdamMoments<T> adam;
    OptaxAdam<T> optax;
    T decay;
    bool amsgrad;
  };

  template <class T>
  static OPTIMCORE_DEVICE_INLINE void prepare(Coefficients<T>& c, const Options& o, double lr,
                                              std::int64_t t) {
    c.adam.set(o, t, lr);
    c.optax.set(c.adam, o, t, lr);
    c.decay = kDecoupled ? lr * o.weight_decay : o.weight_decay;
    c.amsgrad = o.amsgrad;
  }

  template <class V, class T>
  static OPTIMCORE_DEVICE_INLINE V update(V p, V g, auto& state, const Coefficients<T>& c) {
    auto& [m, v, v_max] = state;
    if (!kDecoupled) g = add_decay(g, p, c.decay);
    c.adam.advance(m, v, g);
    v_max = c.amsgrad ? maximum(v_max, v) : V(v);
    const V step = c.optax.step(c.adam, m, v_max, g);
    return kDecoupled ? add_decay(step, p, c.decay) : step;
  }
};

struct Adam : AdamRule<AdamOptions, false> {
  static constexpr const char* name = "Adam";
};

}  // namespace optimcore::detail
