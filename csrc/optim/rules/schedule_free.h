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
    return std::array{kAdamMoments[1], SlotSpec{.name = "z",

                                                .coarsest = StateDType::float32,
                                                .from_first_step = true}};
  }

  enum GroupStatistic : std::uint8_t { kSteps, kWeightSum, kLargestLR, kScheduledLR };
  static constexpr auto group_statistics(const Options& /*o*/) {
    return std::array{SlotSpec{.name = "k", .is_count = true},
                      SlotSpec{.name = "weight_sum", .square = true}, SlotSpec{"lr_max"},
                      SlotSpec{.name = "scheduled_lr", .used_if = true}};
  }

  static const char* conflict(const Options& o) {
    if (o.storage.ema_decay) return "ema_decay has no use here, as eval() already gives an average";
    return o.betas[0] == 0 ? "betas[0] must be above 0, or eval() cannot find the average"
                           : nullptr;
  }

  static const char* dtype_conflict(const Options& o, DType weight) {
    if (size_of(weight) > 2 || o.storage.weight_update != WeightUpdate::nearest) return nullptr;
    return "so weight_update='nearest' would lose the small steps that keep its average true, and "
           "eval() would drift without bound. Use 'stochastic' or 'master'";
  }

  /// A group's statistics once it has counted one more step, and that step's weight in the average.
  struct Progress {
    double k, lr, largest_lr, weight, weight_sum;
  };

  static OPTIMCORE_DEVICE_INLINE Progress next(const Groups<Options>& groups, std::uint32_t g) {
    const Options& o = groups.options[g];
    const double k = groups.statistic(g, kSteps) + 1;
    const double lr = read(o.lr) * (k - 1 < o.warmup_steps ? k / o.warmup_steps : 1);
    const double largest_lr = maximum(lr, groups.statistic(g, kLargestLR));
    const double weight = ::pow(k, o.r) * ::pow(largest_lr, o.weight_lr_power);
    return {k, lr, largest_lr, weight, groups.statistic(g, kWeightSum) + weight};
  }

  /// Counts a step, whether or not any of the group's weights has a gradient.
  static OPTIMCORE_DEVICE_INLINE void advance(const Groups<Options>& groups, std::uint32_t g) {
    const Progress now = next(groups, g);
    groups.statistic(g, kSteps) = now.k;
    groups.statistic(g, kScheduledLR) = now.lr;
    groups.statistic(g, kLargestLR) = now.largest_lr;
    groups.statistic(g, kWeightSum) = now.weight_sum;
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
    const auto [k, lr, largest_lr, weight, weight_sum] = next(groups, g);
    const double share = weight_sum != 0 ? weight / weight_sum : 0;
    c.beta2.set(o.betas[1]);
    c.root_v_correction = ::sqrt(bias_correction(o.betas[1], static_cast<std::int64_t>(k)));
    c.eps = o.eps;
    c.decay = o.weight_decay;
    c.z_rate = lr;
    c.y_rate = lr * (1 - o.betas[0] * (1 - share));
    c.share = share;
    // Trainers make state by a step at rate 0, and may load other weights after that.
    c.is_first = t == 1 || groups.statistic(g, kLargestLR) <= 0;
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
