// The three phases of a step: measure the gradients, decide, apply the rule.
#pragma once

#include "kernels/norms.h"

namespace optimcore::detail {

enum StepOperand : std::uint8_t { kWeight, kGrad, kMaster, kMoment };
inline constexpr int kStepOperands = kMoment + kMaxMoments;

using MeasureGrads = Measure<Squares, kStepOperands, kGrad>;

/// What the decision needs to know about a parameter, beyond its item.
struct Member {
  std::int64_t* step;  ///< Null if it has no gradient.
  std::uint32_t group;
};

/// What was decided for one parameter.
template <class Rule>
struct Orders {
  template <class T>
  struct Constants {
    Factor<T> grad;  ///< Unscales, clips, and turns the gradient round to maximize.
    typename Rule::template Coefficients<T> rule;
  };

  bool idle;
  InPrecision<Constants> constants;
};

/// The part of the decision that is the same for all parameters.
struct Verdict {
  Scalar grad_scale;
  Scalar given_norm;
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
    return skip_nonfinite && !is_finite(norm(squares));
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
      Rule::prepare(c.rule, options, read(options.lr), t);
    });
  }
};

/// What every pass that follows the decision shares.
template <class Rule>
struct StepKernel : Kernel {
  static constexpr int kOperands = kStepOperands;
  static constexpr int kDepth = 1;
  static constexpr bool kFlushSubnormals = true;

  const Orders<Rule>* orders;

  OPTIMCORE_KERNEL bool idle(std::uint32_t item) const { return orders[item].idle; }

  template <class T>
  OPTIMCORE_KERNEL auto constants(std::uint32_t item) const {
    return orders[item].constants.template as<T>();
  }
};

/// The first `kCount` moments. Any that the options do not need read as zeros.
template <int kCount, class At>
OPTIMCORE_KERNEL Moments<typename At::V> load_moments(const At& at) {
  static_assert(kMaxMoments == 3);
  const auto moment = [&](int k) {
    return k < kCount && at.has(kMoment + k) ? at.read(kMoment + k) : typename At::V(0);
  };
  return {moment(0), moment(1), moment(2)};
}

template <int kCount, class At>
OPTIMCORE_KERNEL void store_moments(const At& at, const Moments<typename At::V>& moments) {
  const auto moment = [&](int k) {
    if (k < kCount && at.has(kMoment + k)) at.write(kMoment + k, moments[k]);
  };
  moment(0);
  moment(1);
  moment(2);
}

template <class Rule>
struct Apply : StepKernel<Rule> {
  template <class At, class Constants>
  OPTIMCORE_KERNEL void operator()(const At& at, const Constants& c) const {
    auto moments = load_moments<Rule::kMoments>(at);
    const auto g = load(at, kGrad);
    auto p = load_weight(at, kWeight, kMaster);
    Rule::update(p, c.grad.times(g), moments, c.rule);
    store_weight(at, kWeight, kMaster, p);
    store_moments<Rule::kMoments>(at, moments);
  }
};

}  // namespace optimcore::detail
