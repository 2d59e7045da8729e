// Prodigy's first pass, and the decisions between that and its second.
#pragma once

#include "optim/rules/prodigy.h"
#include "optim/step_kernels.h"

namespace optimcore::detail {

/// Its entries are the sampled elements of each weight. The first three operands are a step's.
struct MeasureProgress : StepKernel<Prodigy, FullPrecision> {
  enum Operand : std::uint8_t { kS = kMaster + 1, kStart };
  using Reducer = Sum;
  static constexpr int kOperands = kStart + 1;
  static constexpr int kSums = 2;
  static constexpr unsigned kPrefetched = 0;

  template <class At, class Constants, class Accumulators>
  OPTIMCORE_DEVICE_INLINE void operator()(const At& at, const Constants& c,
                                          Accumulators& sums) const {
    auto s = at.read(kS);
    auto p0 = at.read(kStart);
    const auto g = load(at, kGrad);
    const auto p = load_any_weight(at);
    if (c.rule.is_first) at.write(kStart, p0 = p);
    if (!c.rule.learns) return;
    const auto terms = Prodigy::measure(p, c.grad.times(g), p0, s, c.rule);
    at.write(kS, s);
    sums[0].add(terms[0]);
    sums[1].add(terms[1]);
  }
};

/// A step is *void* if there is nothing to estimate from: it is skipped, or every `s` is zero.
struct UpdateEstimate : Decision {
  static constexpr int kSums = 2;

  Groups<ProdigyOptions> groups;
  bool* is_void;

  OPTIMCORE_DEVICE_INLINE void report(const std::array<double, kSums>& sums) const {
    *is_void = sums[1] == 0;
    if (!*is_void) Prodigy::estimate(groups, sums[0], sums[1]);
  }
};

/// Completes each tensor's coefficients. A void step moves no weight, and does not count.
struct UseEstimate : Decision {
  PrepareStep<Prodigy> step;
  const bool* is_void;

  OPTIMCORE_DEVICE_INLINE void operator()(double /*total*/, std::uint32_t entry) const {
    auto& own = step.coefficients[entry];
    if (own.idle) return;
    const ParameterMetadata param = step.params[entry];
    if (*is_void) --*param.count;
    own.values.fill(step.entries[entry].dtype[kWeight], [&](auto& c) {
      Prodigy::finish(c.rule, step.groups.options[param.group],
                      Prodigy::current(step.groups, Prodigy::kD));
      if (*is_void) c.rule.dlr = c.rule.decay.of_step = 0;
    });
  }
};

}  // namespace optimcore::detail
