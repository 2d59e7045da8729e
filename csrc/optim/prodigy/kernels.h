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

  template <class T>
  struct WithNoise : Constants<T> {
    std::uint64_t noise_key;  ///< For an `s` in bfloat16, as prodigyopt has it beside such weights.
  };

  template <class T>
  OPTIMCORE_DEVICE_INLINE WithNoise<T> constants(std::uint32_t entry) const {
    return {StepKernel::constants<T>(entry),
            compressed != nullptr ? scramble(compressed[entry].noise_key) : 0};
  }

  template <class At, class T, class Accumulators>
  OPTIMCORE_DEVICE_INLINE void operator()(const At& at, const WithNoise<T>& c,
                                          Accumulators& sums) const {
    // Other dtypes of weight rule this out at compile time.
    if constexpr (!kIsDouble<At>) {
      if (at.dtype(kWeight) == DType::bfloat16 && at.dtype(kS) == DType::bfloat16)
        return measure<BFloat16Encoding>(at, c, sums);
    }
    measure<FullEncoding>(at, c, sums);
  }

 private:
  template <class Stored, class At, class T, class Accumulators>
  static OPTIMCORE_DEVICE_INLINE void measure(const At& at, const WithNoise<T>& c,
                                              Accumulators& sums) {
    using V = typename At::V;
    V s = Stored::template load<false>(at, kS, nullptr);
    V p0 = at.has(kStart) ? Stored::template load<false>(at, kStart, nullptr) : V(0);
    const auto g = load(at, kGrad);
    const auto p = load_any_weight(at);
    const auto keep = [&](int operand, V x) OPTIMCORE_INLINED {
      Stored::template store<false>(at, operand, nullptr, x,
                                    Noise(c.noise_key, at.positions(nullptr)));
    };
    if (c.rule.is_first && at.has(kStart)) keep(kStart, p0 = p);
    if (!c.rule.learns) return;
    const auto terms = Prodigy::measure(p, c.grad.times(g), p0, s, c.rule);
    keep(kS, s);
    sums[0].add(terms[0]);
    sums[1].add(terms[1]);
  }
};

/// A step is *void* if there is nothing to estimate from: it is skipped, or every `s` is zero.
struct UpdateEstimate : Decision {
  static constexpr int kSums = 2;

  Groups<ProdigyOptions> groups;
  bool* is_void;
  /// Whether the sums were taken in float32. Their last digits then depend on the layout of the
  /// weights, and are dropped so that the estimate does not.
  bool is_narrow;

  OPTIMCORE_DEVICE_INLINE void report(const std::array<double, kSums>& sums) const {
    const std::uint64_t kept = ~std::uint64_t{0} << (is_narrow ? 29 : 0);
    const auto cut = [&](double x) {
      return __builtin_bit_cast(double, __builtin_bit_cast(std::uint64_t, x) & kept);
    };
    *is_void = sums[1] == 0;
    if (!*is_void) Prodigy::estimate(groups, cut(sums[0]), cut(sums[1]));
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
