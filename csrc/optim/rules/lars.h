// LARS (You et al., "Large batch training of convolutional networks"), in its two common forms.
#pragma once

#include "optim/rules/sgd.h"
#include "optim/rules/trust.h"

namespace optimcore::detail {

struct LARS : RuleDefaults {
  using Options = LARSOptions;
  static constexpr const char* name = "LARS";
  static constexpr bool kUsesCount = false;

  static void fields(const Options& o, auto&& field) {
    field("momentum", o.momentum, kNonNegative);
    field("weight_decay", o.weight_decay, kNonNegative);
    field("trust_coefficient", o.trust_coefficient, kPositive);
    field("eps", o.eps, kNonNegative);
    field("nesterov", o.nesterov);
    field("adapt", o.adapt, kAdaptNames);
    field("trust_clip", o.trust_clip);
    field("variant", o.variant, std::array{"timm", "optax"});
  }

  static const char* conflict(const Options& o) {
    if (o.nesterov && o.momentum == 0) return "nesterov needs momentum above 0";
    if (o.trust_clip && o.variant == LARSVariant::optax) return "trust_clip needs variant 'timm'";
    return nullptr;
  }

  // optax's buffer has the learning rate in it, so a checkpoint must not pass for the other's.
  static constexpr auto moments(const Options& o) {
    return std::array{
        SlotSpec{.name = o.variant == LARSVariant::optax ? "trace" : "momentum_buffer",
                 .used_if = o.momentum != 0,
                 .from_first_step = o.variant == LARSVariant::timm}};
  }

  // The forms differ in whether decay and the learning rate come early or late.
  template <class T>
  struct Coefficients {
    Momentum<T> momentum;
    T early_decay, late_decay, early_lr, late_lr;
  };

  template <class T>
  static OPTIMCORE_DEVICE_INLINE void prepare(Coefficients<T>& c, const Options& o, double lr,
                                              std::int64_t /*t*/) {
    const bool early = o.variant == LARSVariant::optax;
    c.momentum.set(o.momentum, 1, o.nesterov);
    c.early_decay = early ? o.weight_decay : 0;
    c.late_decay = early ? 0 : o.weight_decay;
    c.early_lr = early ? lr : 1;
    c.late_lr = early ? 1 : lr;
  }

  template <class V, class T>
  static OPTIMCORE_DEVICE_INLINE V direction(V p, V g, const auto& /*state*/,
                                             const Coefficients<T>& c) {
    return add_decay(g, p, c.early_decay);
  }

  static OPTIMCORE_DEVICE_INLINE double ratio(const Options& o, double lr, double weight,
                                              double size) {
    if (!adapts(o)) return 1;
    const double decay = o.variant == LARSVariant::timm ? o.weight_decay * weight : 0;
    const double q =
        weight == 0 || size == 0 ? 1 : o.trust_coefficient * weight / (size + decay + o.eps);
    if (!o.trust_clip) return q;
    return q >= lr ? 1 : q / lr;
  }

  template <class V, class T>
  static OPTIMCORE_DEVICE_INLINE V finish(V p, V u, auto& state, const Coefficients<T>& c,
                                          T ratio) {
    const V scaled = c.early_lr * ratio * add_decay(u, p, c.late_decay);
    return c.late_lr * c.momentum.follow(state[0], scaled);
  }
};

}  // namespace optimcore::detail
