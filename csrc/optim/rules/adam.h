// Adam (Kingma and Ba), AMSGrad (Reddi et al.) and AdamW (Loshchilov and Hutter).
#pragma once

#include "optim/rules/rule.h"

namespace optimcore::detail {

/// Adam's two moments, and their bias-corrected quotient.
template <class T>
struct AdamMoments {
  Average<T> first, second;
  T first_correction, root_correction, eps;

  /// The results come multiplied by `scale`.
  template <class Options>
  OPTIMCORE_DEVICE_INLINE void set(const Options& o, std::int64_t t, double scale) {
    first.set(o.betas[0]);
    second.set(o.betas[1]);
    first_correction = scale * bias_correction(o.betas[0], t);
    root_correction = ::sqrt(bias_correction(o.betas[1], t));
    eps = o.eps;
  }
  template <class V>
  OPTIMCORE_DEVICE_INLINE void advance(V& m, V& v, V g) const {
    m = first.of(m, g);
    v = second.of_square(v, g);
  }
  template <class V>
  OPTIMCORE_DEVICE_INLINE V mean(V m) const {
    return first_correction * m;
  }
  template <class V>
  OPTIMCORE_DEVICE_INLINE V quotient(V m, V v) const {
    return mean(m) / multiply_add(sqrt(v), V(root_correction), V(eps));
  }
};

template <class PublicOptions, bool kDecoupled>
struct AdamRule {
  using Options = PublicOptions;
  static constexpr const char* name = kDecoupled ? "AdamW" : "Adam";
  static constexpr int kMoments = 3;

  static void fields(Options& o, auto&& field) {
    field("lr", o.lr, kNonNegative);
    field("betas", o.betas, kBelowOne);
    field("eps", o.eps, kNonNegative);
    field("weight_decay", o.weight_decay, kNonNegative);
    field("amsgrad", o.amsgrad);
    field("maximize", o.maximize);
  }

  static MomentNames moments(const Options& o) {
    return {"exp_avg", "exp_avg_sq", o.amsgrad ? "max_exp_avg_sq" : nullptr};
  }

  static constexpr bool is_square(int k) { return k > 0; }

  template <class T>
  struct Coefficients {
    AdamMoments<T> adam;
    T decay;
    bool amsgrad;
  };

  template <class T>
  static OPTIMCORE_DEVICE_INLINE void prepare(Coefficients<T>& c, const Options& o, double lr,
                                              std::int64_t t) {
    c.adam.set(o, t, lr);
    c.decay = kDecoupled ? lr * o.weight_decay : o.weight_decay;
    c.amsgrad = o.amsgrad;
  }

  template <class V, class T>
  static OPTIMCORE_DEVICE_INLINE void update(V& p, V g, Moments<V>& state,
                                             const Coefficients<T>& c) {
    auto& [m, v, v_max] = state;
    if (!kDecoupled) g = add_decay(g, p, c.decay);
    c.adam.advance(m, v, g);
    v_max = c.amsgrad ? maximum(v_max, v) : V(v);
    const V move = c.adam.quotient(m, v_max);
    p = p - (kDecoupled ? add_decay(move, p, c.decay) : move);
  }
};

using Adam = AdamRule<AdamOptions, false>;
using AdamW = AdamRule<AdamWOptions, true>;

}  // namespace optimcore::detail
