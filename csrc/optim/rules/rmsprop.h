// RMSprop (Tieleman and Hinton), centred as Graves has it, in PyTorch's form.
#pragma once

#include "optim/rules/rule.h"

namespace optimcore::detail {

struct RMSprop {
  using Options = RMSpropOptions;
  static constexpr const char* name = "RMSprop";
  static constexpr int kMoments = 3;

  static void fields(Options& o, auto&& field) {
    field("lr", o.lr, kNonNegative);
    field("alpha", o.alpha, kFraction);
    field("eps", o.eps, kNonNegative);
    field("weight_decay", o.weight_decay, kNonNegative);
    field("momentum", o.momentum, kNonNegative);
    field("centered", o.centered);
    field("maximize", o.maximize);
  }

  static const char* conflict(const Options& o) {
    if (!o.centered || o.storage.state_dtype != StateDType::int8) return nullptr;
    return "centered subtracts two moments, for which int8 state is too coarse";
  }

  static MomentNames moments(const Options& o) {
    return {"square_avg", o.momentum != 0 ? "momentum_buffer" : nullptr,
            o.centered ? "grad_avg" : nullptr};
  }
  static constexpr bool is_square(int k) { return k == 0; }

  template <class T>
  struct Coefficients {
    Average<T> average;
    T lr, eps, decay, momentum;
    bool centered;
  };

  template <class T>
  static OPTIMCORE_DEVICE_INLINE void prepare(Coefficients<T>& c, const Options& o, double lr,
                                              std::int64_t /*t*/) {
    c.average.set(o.alpha);
    c.lr = lr;
    c.eps = o.eps;
    c.decay = o.weight_decay;
    c.momentum = o.momentum;
    c.centered = o.centered;
  }

  template <class V, class T>
  static OPTIMCORE_DEVICE_INLINE void update(V& p, V g, Moments<V>& state,
                                             const Coefficients<T>& c) {
    auto& [square, buffer, mean] = state;
    g = add_decay(g, p, c.decay);
    V variance = square = c.average.of_square(square, g);
    if (c.centered) {
      mean = c.average.of(mean, g);
      variance = square - mean * mean;
      variance = select(variance < T(0), V(0), variance);
    }
    buffer = c.momentum * buffer + g / (sqrt(variance) + c.eps);
    p = p - c.lr * buffer;
  }
};

}  // namespace optimcore::detail
