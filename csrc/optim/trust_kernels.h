// The two passes of a rule with a trust ratio (optim/rules/trust.h), and the decision between them.
#pragma once

#include "optim/rules/trust.h"
#include "optim/step_kernels.h"

namespace optimcore::detail {

template <class Rule>
inline constexpr bool kAdvancesFirst =
    requires(Moments<float> state, typename Rule::template Coefficients<float> c) {
      Rule::advance(0.0F, state, c);
    };

/// Moves the moments, if the rule does that first, and measures the weight and the direction.
/// Given a tile of on-chip memory, it leaves the direction there. Compressed moments are not stored
/// yet, as the second pass would then go in another direction than was measured.
template <class Rule, class Policy>
struct Advance : StepKernel<Rule, Policy> {
  using Reducer = SumSquares;
  static constexpr int kSums = 2;
  static constexpr unsigned kPrefetched = 0;
  static constexpr unsigned kStreamed = ~(1U << kWeight | 1U << kMaster);
  static constexpr int kDepth = kAdvancesFirst<Rule> ? 1 : 2;

  template <class At, class Constants, class Accumulators, class... Tile>
  OPTIMCORE_DEVICE_INLINE void operator()(const At& at, const Constants& c, Accumulators& sums,
                                          Tile... tile) const {
    constexpr int kMoments = kAdvancesFirst<Rule> ? Rule::kMoments : 0;
    const auto kept = c.keeping.on(at);
    auto moments = load_moments<Rule, kMoments>(kept);
    const auto raw = load(at, kGrad);
    const auto p = kept.weight();
    const auto g = c.grad.times(raw);
    if constexpr (kAdvancesFirst<Rule>) Rule::advance(g, moments, c.rule);
    if constexpr (Policy::kIsPlain) store_moments<Rule, kMoments>(kept, moments);
    const auto u = at.without_padding(Rule::direction(p, g, moments, c.rule));
    (at.keep(tile, u), ...);
    sums[0].add(p);
    sums[1].add(u);
  }
};

/// Turns an entry's two sums into its ratio.
template <class Rule>
struct TrustRatio : Decision {
  const Member* members;
  const typename Rule::Options* groups;
  const double* squares;
  double* ratios;

  OPTIMCORE_DEVICE_INLINE void operator()(double /*total*/, std::uint32_t entry) const {
    const auto& options = groups[members[entry].group];
    ratios[entry] = ratio(options, read(options.lr), squares + 2 * std::size_t{entry});
  }
  static OPTIMCORE_DEVICE_INLINE double ratio(const typename Rule::Options& options, double lr,
                                              const double* pair) {
    return Rule::ratio(options, lr, sqrt(pair[0]), sqrt(pair[1]));
  }
};

/// Moves the weight. It works the direction out again, to the same bits, unless it is `kKept`.
template <class Rule, class Policy, bool kKept = false>
struct Finish : StepKernel<Rule, Policy> {
  using Base = StepKernel<Rule, Policy>;
  static constexpr int kDepth = kKept ? (kAdvancesFirst<Rule> ? 3 : 2) : 1;

  PerEntry ratios;

  template <class T>
  OPTIMCORE_DEVICE_INLINE auto constants(std::uint32_t entry) const {
    struct WithRatio : Base::template Constants<T> {
      T ratio;
    };
    return WithRatio{Base::template constants<T>(entry), static_cast<T>(ratios[entry])};
  }

  template <class At, class Constants, class... Tile>
  OPTIMCORE_DEVICE_INLINE void operator()(const At& at, const Constants& c, Tile... tile) const {
    constexpr bool kAdvanced = kAdvancesFirst<Rule> && Policy::kIsPlain;
    constexpr int kLoaded = kAdvanced && kKept ? 0 : Rule::kMoments;
    const auto kept = c.keeping.on(at);
    auto moments = load_moments<Rule, kLoaded>(kept);
    typename At::V u(0);
    if constexpr (!kAdvanced && !kKept) u = load(at, kGrad);
    auto p = kept.weight();
    if constexpr (kKept) {
      u = at.recall(tile...);
    } else {
      const auto g = c.grad.times(u);
      if constexpr (kAdvancesFirst<Rule> && !kAdvanced) Rule::advance(g, moments, c.rule);
      u = Rule::direction(p, g, moments, c.rule);
    }
    Rule::finish(p, u, moments, c.rule, c.ratio);
    if constexpr (!kAdvanced) store_moments<Rule>(kept, moments);
    move_weight(kept, p, c.average_share);
  }
};

/// Everything that the two passes of one step need.
template <class Rule, class Policy = FullPrecision>
struct TrustStep {
  Advance<Rule, Policy> advance;
  TrustRatio<Rule> trust_ratio;
  Finish<Rule, Policy> finish;
  Pass<kStepOperands> pass;
  Sums sums;
};

}  // namespace optimcore::detail
