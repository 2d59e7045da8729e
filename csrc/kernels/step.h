// The three phases of a step: measure the gradients, decide, apply the rule.
#pragma once

#include "kernels/keeping.h"
#include "kernels/norms.h"

namespace optimcore::detail {

using MeasureGrads = Measure<Squares, kStepOperands, kGrad>;

/// What the decision needs to know about a parameter, beyond its item.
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
struct Verdict {
  Scalar grad_scale;
  Scalar given_norm;
  Scalar skip_if;
  bool norm_is_given;
  bool skip_nonfinite;
  double max_norm;

  Output norm_out;
  bool* skipped_out;
  std::int64_t* step_count;

  OPTIMCORE_KERNEL double norm(double squares) const {
    return norm_is_given ? read(given_norm) : sqrt(squares) / read(grad_scale);
  }
  OPTIMCORE_KERNEL bool skips(double squares) const {
    return (skip_nonfinite && !is_finite(norm(squares))) || read(skip_if) != 0;
  }
  OPTIMCORE_KERNEL double factor(double squares) const {
    return clip_factor(norm(squares), max_norm) / read(grad_scale);
  }
};

template <class Rule>
struct DecideStep : Decision {
  Verdict verdict;
  const Item<kStepOperands>* items;
  const Member* members;
  const typename Rule::Options* groups;
  Orders<Rule>* orders;
  std::uint32_t* counters;  ///< To clear for later passes, if any: one, and one for each item.
  const NarrowMember* narrow_members;
  const std::int64_t* walks;
  Narrow* narrow;  ///< Null in a plain step.
  std::uint64_t seed;

  OPTIMCORE_KERNEL void report(double squares) const {
    if (counters != nullptr) counters[0] = 0;
    const bool skipped = verdict.skips(squares);
    verdict.norm_out.write(verdict.norm(squares));
    if (verdict.skipped_out != nullptr) *verdict.skipped_out = skipped;
    if (verdict.step_count != nullptr && !skipped) ++*verdict.step_count;
  }

  OPTIMCORE_KERNEL void operator()(double squares, std::uint32_t item) const {
    if (counters != nullptr) counters[1 + item] = 0;
    const Member member = members[item];
    Orders<Rule>& order = orders[item];
    order.idle = member.step == nullptr || verdict.skips(squares);
    if (order.idle) return;
    const auto& options = groups[member.group];
    const std::int64_t t = ++*member.step;
    const double factor = verdict.factor(squares);
    order.constants.fill(items[item].dtype[kWeight], [&](auto& c) {
      c.grad.set(options.maximize ? -factor : factor);
      c.average_share = 1 - options.storage.ema_decay.value_or(1);
      Rule::prepare(c.rule, options, read(options.lr), t);
    });
    if (narrow == nullptr) return;
    const NarrowMember& own = narrow_members[item];
    narrow[item] = {own.scales, own.logical != 0 ? walks + own.logical : nullptr,
                    noise_key(seed, t, item),
                    options.storage.weight_update == WeightUpdate::stochastic};
  }
};

/// What every pass that follows the decision shares. `Keeping` is Plain or Narrow.
template <class Rule, class Keeping>
struct StepKernel : Kernel {
  static constexpr int kOperands = kStepOperands;
  static constexpr int kDepth = 1;
  static constexpr bool kFlushSubnormals = true;
  static constexpr unsigned kPrefetched = Keeping::kIsPlain ? 1U << kAverage : ~0U;
  static constexpr Rows kRows = Keeping::kIsPlain ? Rows::all : Rows::few;

  const Orders<Rule>* orders;
  const Narrow* narrow = nullptr;

  OPTIMCORE_KERNEL bool idle(std::uint32_t item) const { return orders[item].idle; }

  template <class T>
  struct Constants : Orders<Rule>::template Constants<T> {
    Keeping keeping;
  };

  template <class T>
  OPTIMCORE_KERNEL Constants<T> constants(std::uint32_t item) const {
    Constants<T> c{orders[item].constants.template as<T>(), {}};
    if constexpr (!Keeping::kIsPlain) c.keeping = {narrow[item]};
    return c;
  }
};

template <class Rule, class Keeping>
struct Apply : StepKernel<Rule, Keeping> {
  template <class At, class Constants>
  OPTIMCORE_KERNEL void operator()(const At& at, const Constants& c) const {
    const auto kept = c.keeping.on(at);
    auto moments = load_moments<Rule>(kept);
    const auto g = load(at, kGrad);
    auto p = kept.weight();
    Rule::update(p, c.grad.times(g), moments, c.rule);
    store_moments<Rule>(kept, moments);
    move_weight(kept, p, c.average_share);
  }
};

/// It has one row of its own, and is given only items that suit that.
template <class Rule, DType kState>
struct ApplyLean : Apply<Rule, Lean<kState>> {
  using OnlyRow = typename Lean<kState>::template Row<Rule>;
  static constexpr int kWidth = Lean<kState>::kWidth;
  static constexpr unsigned kPrefetched = 1U << kAverage;
};

}  // namespace optimcore::detail
