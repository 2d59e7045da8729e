// Schedule-free AdamW (Defazio et al., "The road less scheduled").
//
// `z` takes Adam's steps, without momentum, and `x` is its weighted average. Gradients are taken at
// y = β1 x + (1 - β1) z. In training the weights hold y, from which x follows.
#pragma once

#include "optim/rules/adam.h"

namespace optimcore::detail {

struct AdamWScheduleFree : RuleDefaults {
  using Options = AdamWScheduleFreeOptions;
  static constexpr const char* name = "AdamWScheduleFree";
  static constexpr bool kUsesCount = false;

  static void fields(const Options& o, auto&& field) {
    field("betas", o.betas, kBelowOne);
    field("eps", o.eps, kNonNegative);
    field("weight_decay", o.weight_decay, kNonNegative);
    field("warmup_steps", o.warmup_steps, kNonNegative);
    field("r", o.r, kFinite);
    field("weight_lr_power", o.weight_lr_power, kNonNegative);
  }

  static constexpr auto moments(const Options& /*o*/) {
    return std::array{
        kAdamMoments[1],
        SlotSpec{.name = "z", .used_if = true, .compressible = false, .from_first_step = true}};
  }

  enum GroupStatistic : std::uint8_t { kSteps, kWeightSum, kLargestLR, kScheduledLR };
  static constexpr auto group_statistics(const Options& /*o*/) {
    return std::array{SlotSpec{"k"}, SlotSpec{"weight_sum"}, SlotSpec{"lr_max"},
                      SlotSpec{"scheduled_lr"}};
  }

  static const char* conflict(const Options& o) {
    if (o.storage.ema_decay) return "ema_decay has no use here, as eval() already gives an average";
    return o.betas[0] == 0 ? "betas[0] must be above 0, or eval() cannot find the average"
                           : nullptr;
  }

  /// Of the group's latest step, in the average.
  static OPTIMCORE_DEVICE_INLINE double weight(const Groups<Options>& groups, std::uint32_t g) {
    const Options& o = groups.options[g];
    return ::pow(groups.statistic(g, kSteps), o.r) *
           ::pow(groups.statistic(g, kLargestLR), o.weight_lr_power);
  }

  /// Counts a step, whether or not any of the group's weights has a gradient.
  static OPTIMCORE_DEVICE_INLINE void advance(const Groups<Options>& groups, std::uint32_t g) {
    const Options& o = groups.options[g];
    const double k = ++groups.statistic(g, kSteps);
    const auto warmup = static_cast<double>(o.warmup_steps);
    const double lr = read(o.lr) * (k < warmup ? k / warmup : 1);
    groups.statistic(g, kScheduledLR) = lr;
    groups.statistic(g, kLargestLR) = maximum(lr, groups.statistic(g, kLargestLR));
    groups.statistic(g, kWeightSum) += weight(groups, g);
  }

  template <class T>
  struct Coefficients {
    MovingAverage<T> beta2;
    T root_v_correction, eps, decay;
    T z_rate, y_rate;  ///< How far each goes along Adam's direction.
    T share;           ///< How far y goes towards z.
    bool is_first;
  };

  template <class T>
  static OPTIMCORE_DEVICE_INLINE void prepare(Coefficients<T>& c, const Groups<Options>& groups,
                                              std::uint32_t g, std::int64_t t) {
    const Options& o = groups.options[g];
    const auto k = static_cast<std::int64_t>(groups.statistic(g, kSteps));
    const double lr = groups.statistic(g, kScheduledLR), total = groups.statistic(g, kWeightSum);
    const double share = total != 0 ? weight(groups, g) / total : 0;
    c.beta2.set(o.betas[1]);
    c.root_v_correction = ::sqrt(bias_correction(o.betas[1], k));
    c.eps = o.eps;
    c.decay = o.weight_decay;
    c.z_rate = lr;
    c.y_rate = lr * (1 - o.betas[0] * (1 - share));
    c.share = share;
    c.is_first = t == 1;
  }

  /// With these and a zero gradient, `update` only moves the weights from y to x, or back.
  template <class T>
  static OPTIMCORE_DEVICE_INLINE void prepare_switch(Coefficients<T>& c, const Options& o,
                                                     bool to_eval) {
    c = {};
    c.beta2.set(1);
    c.eps = 1;
    c.share = to_eval ? 1 - 1 / o.betas[0] : 1 - o.betas[0];
  }

  template <class V, class T>
  static OPTIMCORE_DEVICE_INLINE V update(V y, V g, auto& state, const Coefficients<T>& c) {
    auto& [v, z] = state;
    if (c.is_first) z = y;
    v = c.beta2.of_square(v, g);
    const V denominator = multiply_add(sqrt(v), V(c.root_v_correction), V(c.eps));
    const V u = add_decay(g / denominator, y, c.decay);
    const V step = multiply_add(V(c.share), y - z, c.y_rate * u);
    z = z - c.z_rate * u;
    return step;
  }
};

}  // namespace optimcore::detail
