// Stochastic gradient descent with heavy-ball or Nesterov momentum, in PyTorch's form.
#pragma once

#include "rules/rule.h"

namespace optimcore::detail {

struct SGD {
  using Options = SGDOptions;
  static constexpr const char* name = "SGD";

  static void fields(Options& o, auto&& field) {
    field("lr", o.lr, kNonNegative);
    field("momentum", o.momentum, kNonNegative);
    field("dampening", o.dampening, kFraction);
    field("weight_decay", o.weight_decay, kNonNegative);
    field("nesterov", o.nesterov);
    field("maximize", o.maximize);
  }

  static const char* conflict(const Options& o) {
    const bool invalid = o.nesterov && (o.momentum == 0 || o.dampening != 0);
    return invalid ? "nesterov needs momentum above 0 and no dampening" : nullptr;
  }

  static MomentNames moments(const Options& o) {
    return {o.momentum != 0 ? "momentum_buffer" : nullptr};
  }

  template <class T>
  struct Coefficients {
    T lr, momentum, intake, decay;
    bool nesterov;
  };

  template <class T>
  static OPTIMCORE_KERNEL void prepare(Coefficients<T>& c, const Options& o, double lr,
                                       std::int64_t t) {
    c.lr = lr;
    c.momentum = o.momentum;
    // The first gradient fills the buffer undampened.
    c.intake = t == 1 || o.momentum == 0 ? 1 : 1 - o.dampening;
    c.decay = o.weight_decay;
    c.nesterov = o.nesterov;
  }

  template <class V, class T>
  static OPTIMCORE_KERNEL void update(V& p, V g, Moments<V>& state, const Coefficients<T>& c) {
    V& buffer = state[0];
    g = add_decay(g, p, c.decay);
    buffer = c.momentum * buffer + c.intake * g;
    p = p - c.lr * (c.nesterov ? g + c.momentum * buffer : buffer);
  }
};

}  // namespace optimcore::detail
