// The three phases of a step: measure the gradients, decide, apply the rule.
#pragma once

#include "grad/norm_kernels.h"
#include "optim/storage_policy.h"

namespace optimcore::detail {

using MeasureGrads = Measure<SumSquares, kStepOperands, kGrad>;

/// What the decision needs to know about a parameter, beyond its entry.
struct Member {
  std::int64_t* step;  ///< Null if it has no gradient.
  std::uint32_t group;
};

/// The same for a step that keeps anything narrow.
struct NarrowMember {
  std::array<std::uint16_t*, kMaxMoments> scales;
  std::int64_t logical;  ///< Where its walk of logical indices starts. Zero if it is row-major.
};

/// What was decided for one parameter.
template <class Rule>
struct Orders {
  template <class T>
  struct Constants {
    Factor<T> grad;  ///< Unscales, clips, and turns the gradient round to maximize.
    T average_share;
    typename Rule::template Coefficients<T> rule;
  };

  bool idle;
  InPrecision<Constants> constants;
};

/// The part of the decision that is the same for all parameters.
struct ClipDecision {
  Scalar grad_scale;
  Scalar given_norm;
  Scalar skip_if;
  bool norm_is_given;
  bool skip_nonfinite;
  double max_norm;

  Output norm_out;
  bool* skipped_out;
  std::int64_t* step_count;

  OPTIMCORE_DEVICE_INLINE double norm(double squares) const {
    return norm_is_given ? read(given_norm) : sqrt(squares) / read(grad_scale);
  }
  OPTIMCORE_DEVICE_INLINE bool skips(double squares) const {
    return (skip_nonfinite && !is_finite(norm(squares))) || read(skip_if) != 0;
  }
  OPTIMCORE_DEVICE_INLINE double factor(double squares) const {
    return clip_factor(norm(squares), max_norm) / read(grad_scale);
  }
};

template <class Rule>
struct DecideStep : Decision {
  ClipDecision clip;
  const TensorEntry<kStepOperands>* entries;
  const Member* members;
  const typename Rule::Options* groups;
  Orders<Rule>* orders;
  std::uint32_t* counters;  ///< To clear for later passes, if any: one, and one for each entry.
  const NarrowMember* narrow_members;
  const std::int64_t* stride_table;
  Compressed* narrow;  ///< Null in a plain step.
  std::uint64_t seed;

  OPTIMCORE_DEVICE_INLINE void report(double squares) const {
    if (counters != nullptr) counters[0] = 0;
    const bool skipped = clip.skips(squares);
    clip.norm_out.write(clip.norm(squares));
    if (clip.skipped_out != nullptr) *clip.skipped_out = skipped;
    if (clip.step_count != nullptr && !skipped) ++*clip.step_count;
  }

  OPTIMCORE_DEVICE_INLINE void operator()(double squares, std::uint32_t entry) const {
    if (counters != nullptr) counters[1 + entry] = 0;
    const Member member = members[entry];
    Orders<Rule>& order = orders[entry];
    order.idle = member.step == nullptr || clip.skips(squares);
    if (order.idle) return;
    const auto& options = groups[member.group];
    const std::int64_t t = ++*member.step;
    const double factor = clip.factor(squares);
    order.constants.fill(entries[entry].dtype[kWeight], [&](auto& c) {
      c.grad.set(options.maximize ? -factor : factor);
      c.average_share = 1 - options.storage.ema_decay.value_or(1);
      Rule::prepare(c.rule, options, read(options.lr), t);
    });
    if (narrow == nullptr) return;
    const NarrowMember& own = narrow_members[entry];
    narrow[entry] = {own.scales, own.logical != 0 ? stride_table + own.logical : nullptr,
                     noise_key(seed, t, entry),
                     options.storage.weight_update == WeightUpdate::stochastic};
  }
};

/// What every pass that follows the decision shares. `Policy` is FullPrecision or Compressed.
template <class Rule, class Policy>
struct StepKernel : Kernel {
  static constexpr int kOperands = kStepOperands;
  static constexpr int kDepth = 1;
  constexpr bool flushes_subnormals() const { return true; }
  static constexpr unsigned kPrefetched = Policy::kIsPlain ? 1U << kAverage : ~0U;
  static constexpr Specialize kSpecialize =
      Policy::kIsPlain ? Specialize::common : Specialize::bfloat16;

  const Orders<Rule>* orders;
  const Compressed* narrow = nullptr;

  OPTIMCORE_DEVICE_INLINE bool idle(std::uint32_t entry) const { return orders[entry].idle; }

  template <class T>
  struct Constants : Orders<Rule>::template Constants<T> {
    Policy keeping;
  };

  template <class T>
  OPTIMCORE_DEVICE_INLINE Constants<T> constants(std::uint32_t entry) const {
    Constants<T> c{orders[entry].constants.template as<T>(), {}};
    if constexpr (!Policy::kIsPlain) c.keeping = {narrow[entry]};
    return c;
  }
};

template <class Rule, class Policy>
struct Apply : StepKernel<Rule, Policy> {
  template <class At, class Constants>
  OPTIMCORE_DEVICE_INLINE void operator()(const At& at, const Constants& c) const {
    const auto kept = c.keeping.on(at);
    auto moments = load_moments<Rule>(kept);
    const auto g = load(at, kGrad);
    auto p = kept.weight();
    Rule::update(p, c.grad.times(g), moments, c.rule);
    store_moments<Rule>(kept, moments);
    move_weight(kept, p, c.average_share);
  }
};

/// It has one row of its own, and is given only entries that suit that.
template <class Rule, DType kState>
struct ApplyLean : Apply<Rule, Lean<kState>> {
  using FixedDTypes = typename Lean<kState>::template DTypes<Rule>;
  static constexpr int kWidth = Lean<kState>::kWidth;
  static constexpr unsigned kPrefetched = 1U << kAverage;
};

}  // namespace optimcore::detail
