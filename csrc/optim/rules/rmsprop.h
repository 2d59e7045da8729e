// RMSprop (Tieleman and Hinton), centred as Graves has it, in PyTorch's form.
#pragma once

#include "optim/rules/rule.h"

namespace optimcore::detail {

struct RMSprop : RuleDefaults {
  using Options = RMSpropOptions;
  static constexpr const char* name = "RMSprop";
  static constexpr bool kUsesCount = false;

  static void fields(const Options& o, auto&& field) {
    field("alpha", o.alpha, kFraction);
    field("eps", o.eps, kNonNegative);
    field("weight_decay", o.weight_decay, kNonNegative);
    field("momentum", o.momentum, kNonNegative);
    field("centered", o.centered);
  }

  static const char* conflict(const Options& o) {
    if (!o.centered || o.storage.state_dtype != StateDType::int8) return nullptr;
    return "centered subtracts two moments, for which int8 state is too coarse";
  }

  // The variance is the difference of two averages. Rounded, it could come out as zero.
  static constexpr auto moments(const Options& o) {
    return std::array{SlotSpec{.name = "square_avg", .square = true, .compressible = !o.centered},
                      SlotSpec{.name = "momentum_buffer", .used_if = o.momentum != 0},
                      SlotSpec{.name = "grad_avg", .used_if = o.centered, .compressible = false}};
  }

  template <class T>
  struct Coefficients {
    MovingAverage<T> average;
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
  static OPTIMCORE_DEVICE_INLINE V update(V p, V g, auto& state, const Coefficients<T>& c) {
    auto& [square, buffer, mean] = state;
    g = add_decay(g, p, c.decay);
    V variance = square = c.average.of_square(square, g);
    if (c.centered) {
      mean = c.average.of(mean, g);
      variance = square - mean * mean;
      variance = select(variance < T(0), V(0), variance);
    }
    buffer = c.momentum * buffer + g / (sqrt(variance) + c.eps);
    return c.lr * buffer;
  }
};

}  // namespace optimcore::detail
