// Adam (Kingma and Ba), AMSGrad (Reddi et al.) and AdamW (Loshchilov and Hutter).
#pragma once

#include "rules/rule.h"

namespace optimcore::detail {

template <class PublicOptions, bool kDecoupled>
struct AdamRule {
  using Options = PublicOptions;
  static constexpr const char* name = kDecoupled ? "AdamW" : "Adam";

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

  template <class T>
  struct Coefficients {
    Average<T> first, second;
    T step_size, root_correction, eps, decay;
    bool amsgrad;
  };

  template <class T>
  static OPTIMCORE_KERNEL void prepare(Coefficients<T>& c, const Options& o, double lr,
                                       std::int64_t t) {
    c.first.set(o.betas[0]);
    c.second.set(o.betas[1]);
    c.step_size = lr * bias_correction(o.betas[0], t);
    c.root_correction = ::sqrt(bias_correction(o.betas[1], t));
    c.eps = o.eps;
    c.decay = kDecoupled ? lr * o.weight_decay : o.weight_decay;
    c.amsgrad = o.amsgrad;
  }

  template <class V, class T>
  static OPTIMCORE_KERNEL void update(V& p, V g, Moments<V>& state, const Coefficients<T>& c) {
    auto& [m, v, v_max] = state;
    if (!kDecoupled) g = add_decay(g, p, c.decay);
    m = c.first.of(m, g);
    v = c.second.of_square(v, g);
    if (c.amsgrad) v_max = maximum(v_max, v);
    const V move = c.step_size * m / (sqrt(c.amsgrad ? v_max : v) * c.root_correction + c.eps);
    p = p - (kDecoupled ? add_decay(move, p, c.decay) : move);
  }
};

using Adam = AdamRule<AdamOptions, false>;
using AdamW = AdamRule<AdamWOptions, true>;

}  // namespace optimcore::detail
