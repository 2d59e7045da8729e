// Adagrad (Duchi et al.), in PyTorch's form.
#pragma once

#include "optim/rules/rule.h"

namespace optimcore::detail {

struct Adagrad {
  using Options = AdagradOptions;
  static constexpr const char* name = "Adagrad";
  static constexpr int kMoments = 1;

  static void fields(Options& o, auto&& field) {
    field("lr", o.lr, kNonNegative);
    field("lr_decay", o.lr_decay, kNonNegative);
    field("weight_decay", o.weight_decay, kNonNegative);
    field("initial_accumulator_value", o.initial_accumulator_value, kNonNegative);
    field("eps", o.eps, kNonNegative);
    field("maximize", o.maximize);
  }

  static MomentNames moments(const Options& /*o*/) { return {"sum"}; }
  static constexpr bool is_square(int /*k*/) { return true; }

  template <class T>
  struct Coefficients {
    T lr, eps, decay, initial;
    bool first;
  };

  template <class T>
  static OPTIMCORE_DEVICE_INLINE void prepare(Coefficients<T>& c, const Options& o, double lr,
                                              std::int64_t t) {
    c.lr = lr / (1 + static_cast<double>(t - 1) * o.lr_decay);
    c.eps = o.eps;
    c.decay = o.weight_decay;
    c.initial = o.initial_accumulator_value;
    c.first = t == 1;
  }

  template <class V, class T>
  static OPTIMCORE_DEVICE_INLINE void update(V& p, V g, Moments<V>& state,
                                             const Coefficients<T>& c) {
    g = add_decay(g, p, c.decay);
    state[0] = (c.first ? V(c.initial) : state[0]) + g * g;
    p = p - c.lr * (g / (sqrt(state[0]) + c.eps));
  }
};

}  // namespace optimcore::detail
