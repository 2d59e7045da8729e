// Adafactor (Shazeer and Stern): one formula, and the options by which three libraries spell it.
//
// A matrix keeps running means of g² along its rows and its columns, r and c, and takes
// r_i c_j / mean(r) for each element's second moment. A vector is one row that keeps only c.
// optim/adafactor/ has the passes.
#pragma once

#include <limits>

#include "optim/rules/rule.h"

namespace optimcore::detail {

struct AdafactorFormulaOptions {
  Scalar lr;
  bool relative_step = true;  ///< The rate is at most 1 / √t.
  bool warmup_init = false;   ///< `lr` is multiplied by t.
  double decay_rate = 0;      ///< 1 - β2 is t to this power.
  double added_eps = 0;       ///< Is added to g².
  /// The least root of a second moment, and the least mean(r). Unset, it is the dtype's epsilon.
  std::optional<double> least_eps = 0;
  double clip_threshold = 1;
  std::optional<double> least_weight_rms;  ///< Set if steps grow with the weight's size.
  std::optional<double> beta1;
  double weight_decay = 0;
  /// What the decay is multiplied by: the step size that follows from `lr`, `lr`, or nothing.
  enum class Decay : std::uint8_t { by_step_size, by_lr, as_it_is } decay = Decay::by_step_size;
  double step_offset = 0;  ///< Is taken from t, for β2.
  OptaxForm optax;
  bool maximize = false;
  Storage storage;

  AdafactorFormulaOptions() = default;
  constexpr AdafactorFormulaOptions(const AdafactorOptions& o)
      : lr(o.lr),
        decay_rate(o.beta2_decay),
        least_eps(o.eps.gradient),
        clip_threshold(o.d),
        least_weight_rms(o.eps.weight),
        weight_decay(o.weight_decay),
        decay(Decay::by_lr),
        maximize(o.maximize),
        storage(o.storage) {}
  constexpr AdafactorFormulaOptions(const TransformersAdafactorOptions& o)
      : lr(o.relative_step ? Scalar(o.warmup_init ? 1e-6 : 1e-2) : o.lr),
        relative_step(o.relative_step),
        warmup_init(o.warmup_init),
        decay_rate(o.decay_rate),
        added_eps(o.eps[0]),
        clip_threshold(o.clip_threshold),
        least_weight_rms(o.scale_parameter ? std::optional(o.eps[1]) : std::nullopt),
        beta1(o.beta1),
        weight_decay(o.weight_decay),
        maximize(o.maximize),
        storage(o.storage) {}
};

struct AdafactorFormula : RuleDefaults {
  using Options = AdafactorFormulaOptions;

  static constexpr auto moments(const Options& o) {
    return std::array{SlotSpec{.name = "exp_avg", .used_if = o.beta1.has_value()}};
  }

  /// Of `row_var` for `axis` 1 from the end, and of `col_var` for 2.
  static std::optional<Dims> factored_shape(const Dims& weight, std::int64_t axis) {
    if (weight.size() < 2) return std::nullopt;
    Dims shape = weight;
    shape[shape.size() - axis] = 1;
    return shape;
  }
  static std::optional<Dims> unfactored_shape(const Dims& weight, std::int64_t /*unused*/) {
    return weight.size() < 2 ? std::optional(weight) : std::nullopt;
  }

  enum Statistic : std::uint8_t { kRowVariance, kColumnVariance, kVariance, kWeightRMS };
  static constexpr auto statistics_with(bool weight_rms) {
    const auto variance = [](const char* slot, ShapeFunction shape, std::int64_t axis) {
      return SlotSpec{
          .name = slot, .shape = shape, .shape_argument = axis, .always_float64 = false};
    };
    return std::array{variance("row_var", factored_shape, 1),
                      variance("col_var", factored_shape, 2),
                      variance("variance", unfactored_shape, 0),
                      SlotSpec{.name = "RMS", .used_if = weight_rms, .shape = scalar_shape}};
  }
  static constexpr auto statistics(const Options& /*o*/) { return statistics_with(true); }

  /// Added to g², 1e-30 dwarfs all subnormal numbers.
  static double least_denominator(const Options& o) {
    return o.added_eps >= 1e-30 ? 1 : o.least_eps.value_or(1);
  }

  template <class T>
  struct Coefficients {
    T take, added_eps, least_eps;  ///< `take` is 1 - β2.
    T largest_factor;
    MovingAverage<T> beta1;
    T step_size, decay;  ///< `set_step_size` fills these in.
    bool measures_weight;
  };

  template <class T>
  static OPTIMCORE_DEVICE_INLINE void prepare(Coefficients<T>& c, const Options& o, double /*lr*/,
                                              std::int64_t t) {
    const double least = o.least_eps.value_or(std::numeric_limits<T>::epsilon());
    c.take = ::pow(static_cast<double>(t) - o.step_offset, o.decay_rate);
    c.added_eps = o.added_eps;
    c.least_eps = least;
    c.largest_factor = 1 / least;
    c.beta1.set(o.beta1.value_or(0));
    c.measures_weight = o.least_weight_rms.has_value();
  }

  /// The next value of a row's or a column's statistic, in the arithmetic of `Mean`.
  template <class T, class Mean>
  static OPTIMCORE_DEVICE_INLINE T moved(T variance, Mean mean_square, const Coefficients<T>& c) {
    return (1 - Mean{c.take}) * variance + c.take * (mean_square + c.added_eps);
  }

  /// √(mean(r) / r_i)
  template <class T>
  static OPTIMCORE_DEVICE_INLINE T row_factor(T variance, T mean, const Coefficients<T>& c) {
    return sqrt(maximum(mean, c.least_eps)) / sqrt(variance);
  }

  /// g / √(r_i c_j / mean(r))
  template <class V, class T>
  static OPTIMCORE_DEVICE_INLINE V direction(V g, V row_factor, V column_variance,
                                             const Coefficients<T>& c) {
    const V factor = row_factor * reciprocal_root(column_variance);
    return g * select(factor > c.largest_factor, V(c.largest_factor), factor);
  }

  /// From the root mean squares of the direction and of the weight.
  template <class T>
  static OPTIMCORE_DEVICE_INLINE void set_step_size(Coefficients<T>& c, const Options& o, double t,
                                                    double direction_rms, double weight_rms) {
    const double lr = read(o.lr);
    double size = o.warmup_init ? lr * t : lr;
    if (o.relative_step && size > 1 / sqrt(t)) size = 1 / sqrt(t);
    if (o.least_weight_rms) size *= maximum(weight_rms, *o.least_weight_rms);
    c.step_size = size / maximum(direction_rms / o.clip_threshold, 1.0);
    using enum Options::Decay;
    c.decay = o.weight_decay * (o.decay == as_it_is ? 1 : o.decay == by_lr ? lr : size);
  }

  /// Takes the direction `u` in place of the gradient.
  template <class V, class T>
  static OPTIMCORE_DEVICE_INLINE V update(V p, V u, auto& state, const Coefficients<T>& c) {
    state[0] = c.beta1.of(state[0], c.step_size * u);
    return add_decay(state[0], p, c.decay);
  }
};

inline constexpr Range kDecayRates{-kLargest, 0, "finite and at most 0"};

/// PyTorch's.
struct Adafactor : RuleDefaults {
  using Options = AdafactorOptions;
  static constexpr const char* name = "Adafactor";

  static void fields(const Options& o, auto&& field) {
    field("beta2_decay", o.beta2_decay, kDecayRates);
    field("eps", o.eps.gradient, o.eps.weight, kNonNegative);
    field("d", o.d, Range{1, kInfinity, "at least 1"});
    field("weight_decay", o.weight_decay, kNonNegative);
  }

  static constexpr std::array<SlotSpec, 0> moments(const Options& /*o*/) { return {}; }
  static constexpr auto statistics(const Options& /*o*/) {
    return AdafactorFormula::statistics_with(false);
  }

  static const char* conflict(const Options& o) {
    if (o.storage.state_dtype == StateDType::float32) return nullptr;
    return "state_dtype has nothing to compress, as Adafactor keeps no moment";
  }
};

struct TransformersAdafactor : RuleDefaults {
  using Options = TransformersAdafactorOptions;
  static constexpr const char* name = "transformers.Adafactor";
  /// Python spells the largest as None.
  static constexpr Range kLearningRates{0, kLargest, kNonNegative.text, true};

  static void fields(const Options& o, auto&& field) {
    field("eps", o.eps, kNonNegative);
    field("clip_threshold", o.clip_threshold, Range{kPositive.low, kInfinity, "above 0"});
    field("decay_rate", o.decay_rate, kDecayRates);
    field("beta1", o.beta1, kBelowOne);
    field("weight_decay", o.weight_decay, kNonNegative);
    field("scale_parameter", o.scale_parameter);
    field("relative_step", o.relative_step);
    field("warmup_init", o.warmup_init);
  }

  static constexpr auto moments(const Options& o) { return AdafactorFormula::moments(o); }
  static constexpr auto statistics(const Options& o) {
    return AdafactorFormula::statistics_with(o.scale_parameter);
  }

  static const char* conflict(const Options& o) {
    if (!o.relative_step && o.lr.value == kLargest) return "lr=None needs relative_step";
    if (!o.relative_step && o.warmup_init) return "warmup_init needs relative_step";
    if (o.beta1 || o.storage.state_dtype == StateDType::float32) return nullptr;
    return "state_dtype has nothing to compress without beta1";
  }
};

/// optax's. Its options are the formula's own, so that they can be traced. optimcore.jax arranges
/// each weight so that the axes to factor come last.
struct OptaxAdafactor : RuleDefaults {
  struct Options : AdafactorFormulaOptions {
    constexpr Options() {
      relative_step = false;
      decay = Decay::as_it_is;
    }
  };
  static constexpr const char* name = "optax.Adafactor";

  static void fields(const Options& o, auto&& field) {
    field("decay_rate", o.decay_rate, kDecayRates);
    field("decay_offset", o.step_offset, kFinite);
    field("eps", o.added_eps, kNonNegative);
    field("clipping_threshold", o.clip_threshold, Range{kPositive.low, kInfinity, "above 0"});
    field("least_weight_rms", o.least_weight_rms, kNonNegative);
    field("momentum", o.beta1, kBelowOne);
    field("weight_decay", o.weight_decay, kNonNegative);
  }

  static constexpr auto moments(const Options& o) { return AdafactorFormula::moments(o); }
  static constexpr auto statistics(const Options& /*o*/) {
    return AdafactorFormula::statistics_with(false);
  }

  static const char* conflict(const Options& o) {
    if (o.beta1 || o.storage.state_dtype == StateDType::float32) return nullptr;
    return "state_dtype has nothing to compress without momentum";
  }
};

}  // namespace optimcore::detail
