// The kernels of a step: computing each tensor's coefficients, and applying an element-wise rule.
#pragma once

#include "backend/kernel.h"
#include "optim/clip_decision.h"
#include "optim/storage.h"

namespace optimcore::detail {

/// What `PrepareStep` needs to know about a parameter, beyond its entry.
struct ParameterMetadata {
  std::int64_t* count;  ///< Null if the step leaves it alone.
  std::uint32_t group;
};

/// The same for `Compressed` storage.
template <class Rule>
struct CompressedMetadata {
  std::array<std::uint16_t*, kMomentCount<Rule>> scales;
  std::uint32_t index_strides_at;  ///< In the stride table, or zero (`Compressed::index_strides`).
  std::uint32_t first_index;       ///< Of a shard's first element in the whole, modulo 2^32.
  std::array<Encoding, kMomentCount<Rule>> encodings;
};

template <class Rule>
struct TensorCoefficients {
  template <class T>
  struct In {
    Factor<T> grad;  ///< Unscales, clips, and negates the gradient to maximize.
    T average_share;
    typename Rule::template Coefficients<T> rule;
  };

  bool idle;
  InPrecision<In> values;
};

template <class Rule>
concept PreparesStatistics =
    requires(typename Rule::template Coefficients<float> c, typename Rule::Options options) {
      Rule::prepare(c, options, 0.0, 1, nullptr);
    };

/// Decides whether to clip or skip, counts the step, and computes each tensor's coefficients.
template <class Rule>
struct PrepareStep : Decision {
  ClipDecision clip;
  const TensorEntry<kStepOperands<Rule>>* entries;
  const ParameterMetadata* params;
  Groups<typename Rule::Options> groups;
  double* const* statistics;  ///< For each entry, one for each of the rule's.
  TensorCoefficients<Rule>* coefficients;
  std::uint32_t* counters;  ///< To clear for later passes, if any: one, and one for each entry.

  // Null unless some tensor has compressed storage.
  const CompressedMetadata<Rule>* compressed_metadata;
  const std::int64_t* stride_table;
  CompressedFor<Rule>* compressed;
  std::uint64_t seed;
  const std::uint32_t* noise_words;  ///< As in `Traced`. If not null, they replace `seed`.

  OPTIMCORE_DEVICE_INLINE void report(double squares) const {
    if (counters != nullptr) counters[0] = 0;
    clip.report(squares);
  }

  OPTIMCORE_DEVICE_INLINE void operator()(double squares, std::uint32_t entry) const {
    if (counters != nullptr) counters[1 + entry] = 0;
    if (clip.own_squares != nullptr) squares = clip.own_squares[entry];
    const ParameterMetadata param = params[entry];
    TensorCoefficients<Rule>& own = coefficients[entry];
    own.idle = param.count == nullptr || clip.skips(squares);
    if (own.idle) return;
    const auto& options = groups.options[param.group];
    const std::int64_t t = ++*param.count;
    const double factor = clip.factor(squares);
    own.values.fill(entries[entry].dtype[kWeight], [&](auto& c) {
      c.grad.set(options.maximize ? -factor : factor);
      c.average_share = 1 - options.storage.ema_decay.value_or(1);
      if constexpr (kGroupStatisticCount<Rule> > 0) {
        Rule::prepare(c.rule, groups, param.group, t);
      } else if constexpr (PreparesStatistics<Rule>) {
        Rule::prepare(c.rule, options, read(options.lr), t,
                      statistics + std::size_t{entry} * kStatisticCount<Rule>);
      } else {
        Rule::prepare(c.rule, options, read(options.lr), t);
      }
    });
    describe_storage(entry, t);
  }

  OPTIMCORE_DEVICE_INLINE void describe_storage(std::uint32_t entry, std::int64_t t) const {
    if (compressed == nullptr) return;
    const ParameterMetadata param = params[entry];
    const auto& options = groups.options[param.group];
    const CompressedMetadata<Rule>& stored = compressed_metadata[entry];
    const std::uint32_t* words = noise_words;
    const std::uint64_t key =
        words != nullptr ? noise_key(std::uint64_t{words[1]} << 32 | words[0], t, words[2 + entry])
                         : noise_key(seed, t, stored.first_index);
    compressed[entry] = {
        stored.scales,
        stored.index_strides_at != 0 ? stride_table + stored.index_strides_at : nullptr, key,
        stored.encodings, options.storage.weight_update == WeightUpdate::stochastic};
  }
};

/// What every pass after `PrepareStep` shares. `Policy` is one of optim/storage.h.
template <class Rule, class Policy>
struct StepKernel : Kernel {
  static constexpr int kOperands = kStepOperands<Rule>;
  static constexpr int kDepth = 1;
  static constexpr unsigned kPrefetched = Policy::kIsCompressed ? ~0U : 1U << kAverage;
  static constexpr Specialize kSpecialize =
      Policy::kIsCompressed ? Specialize::bfloat16 : Specialize::common;

  const TensorCoefficients<Rule>* coefficients;
  const CompressedFor<Rule>* compressed = nullptr;
  bool may_flush = true;

  constexpr bool flushes_subnormals() const { return may_flush; }
  OPTIMCORE_DEVICE_INLINE bool idle(std::uint32_t entry) const { return coefficients[entry].idle; }

  template <class T>
  struct Constants : TensorCoefficients<Rule>::template In<T> {
    Policy storage;
  };

  template <class T>
  OPTIMCORE_DEVICE_INLINE Constants<T> constants(std::uint32_t entry) const {
    Constants<T> c{coefficients[entry].values.template as<T>(), {}};
    if constexpr (Policy::kIsCompressed) c.storage = {compressed[entry]};
    return c;
  }
};

template <class Rule, class Policy>
struct Apply : StepKernel<Rule, Policy> {
  static constexpr bool kTallies = true;

  template <class At, class Constants, class... Tally>
  OPTIMCORE_DEVICE_INLINE void operator()(const At& at, const Constants& c,
                                          const Tally&... tally) const {
    const auto stored = c.storage.on(at);
    auto moments = load_moments<Rule>(stored);
    const auto g = load(at, kGrad);
    const auto p = stored.weight();
    const auto step = Rule::update(p, c.grad.times(g), moments, c.rule);
    // The weight goes first, which frees its registers for encoding the moments.
    move_weight<Rule>(stored, p, step, c.average_share, tally...);
    store_moments<Rule>(stored, moments);
  }
};

}  // namespace optimcore::detail
