// Muon (Jordan et al.), with NorMuon (Li et al.) and cautious weight decay (Chen et al.).
//
// These are its element-wise parts. Between `advance` and `finish` each matrix's direction is
// normalised and orthogonalised, which optim/muon/ does.
#pragma once

#include <string>

#include "optim/rules/rule.h"

namespace optimcore::detail {

struct Muon : RuleDefaults {
  using Options = WithOptax<MuonOptions>;
  static constexpr const char* name = "Muon";
  static constexpr bool kUsesCount = false;

  static void fields(const Options& o, auto&& field) {
    field("weight_decay", o.weight_decay, kNonNegative);
    field("momentum", o.momentum, kFraction);
    field("nesterov", o.nesterov);
    field("ns_coefficients", o.ns_coefficients.every_step, o.ns_coefficients.each_step, kFinite,
          "polar_express", NSCoefficients::polar_express().each_step);
    field("eps", o.eps, kNonNegative);
    field("ns_steps", o.ns_steps, Range{0, 99, "between 0 and 99"});
    field("adjust_lr_fn", o.adjust_lr_fn,
          std::array{"original", "match_rms_adamw", "spectral_unclamped"}, NoneIsFirst{});
    field("use_muon", o.use_muon);
    field("adamw_betas", o.adamw_betas, kBelowOne);
    field("adamw_eps", o.adamw_eps, kNonNegative);
    field("batch_axes", o.batch_axes, Range{0, 62, "between 0 and 62"});
    field("split", o.split.equal_parts, o.split.sizes,
          Range{1, 0x1p48, "between 1 and a tensor's rows"});
    field("normuon_beta", o.normuon_beta, kBelowOne);
    field("cautious_decay", o.cautious_decay);
    field("transposed", o.transposed);
  }

  static constexpr auto moments(const Options& /*o*/) {
    return std::array{SlotSpec{"momentum_buffer"}};
  }

  static constexpr auto statistics(const Options& o) {
    return std::array{SlotSpec{.name = "second_momentum_buffer",
                               .used_if = o.normuon_beta.has_value(),
                               .shape = o.transposed ? shape_of_columns : shape_of_rows,
                               .shape_argument = row_axis(o)}};
  }

  /// The options may not have been validated yet.
  static constexpr std::int64_t row_axis(const Options& o) {
    return std::clamp<std::int64_t>(o.batch_axes.value_or(0), 0, 62);
  }

  /// One number for each row.
  static std::optional<Dims> shape_of_rows(const Dims& weight, std::int64_t row_axis) {
    Dims shape = weight;
    for (auto axis = row_axis + 1; axis < std::ssize(shape); ++axis) shape[axis] = 1;
    return shape;
  }

  /// One number for each column.
  static std::optional<Dims> shape_of_columns(const Dims& weight, std::int64_t row_axis) {
    Dims shape = weight;
    if (row_axis < std::ssize(shape)) shape[row_axis] = 1;
    return shape;
  }

  /// The axis along which `split` cuts.
  static constexpr std::int64_t output_axis(const Options& o) {
    return row_axis(o) + (o.transposed ? 1 : 0);
  }

  static constexpr std::int64_t least_rank(const Options& o) {
    if (!o.use_muon) return row_axis(o) + 2;
    return *o.use_muon ? 0 : std::numeric_limits<std::int64_t>::max();
  }

  static constexpr const char* kFallback = "AdamW";
  static AdamWOptions fallback(const Options& o) {
    return {.lr = o.lr,
            .betas = o.adamw_betas,
            .eps = o.adamw_eps,
            .weight_decay = o.weight_decay,
            .maximize = o.maximize,
            .storage = o.storage};
  }

  static std::string misfit(const Options& o, const Dims& shape);  // In optim/muon/matrices.cpp.

  /// The usual size of AdamW's steps, for each unit of the learning rate.
  static constexpr double kAdamWRMS = 0.2;

  /// A matrix's factor on the learning rate.
  static double lr_factor(const Options& o, double rows, double columns) {
    if (o.transposed) std::swap(rows, columns);
    if (o.adjust_lr_fn == AdjustLR::match_rms_adamw)
      return kAdamWRMS * sqrt(std::max(rows, columns));
    if (o.adjust_lr_fn == AdjustLR::spectral_unclamped) return sqrt(rows / columns);
    return sqrt(std::max(1.0, rows / columns));
  }

  template <class T>
  struct Coefficients {
    MovingAverage<T> momentum;
    MovingAverage<T> ahead;  ///< How Nesterov's direction mixes the momentum and the gradient.
    T lr, decay;
    bool nesterov, cautious;
  };

  template <class T>
  static OPTIMCORE_DEVICE_INLINE void prepare(Coefficients<T>& c, const Options& o, double lr,
                                              std::int64_t t, double* const* /*statistics*/) {
    c.momentum.set(o.momentum);
    c.ahead = c.momentum;
    c.lr = lr;
    if (o.optax.is_on) {  // It corrects the momentum's bias.
      const double now = bias_correction(o.momentum, t);
      c.ahead.keep = o.nesterov ? o.momentum * bias_correction(o.momentum, t + 1) : now;
      c.ahead.take = o.nesterov ? (1 - o.momentum) * now : 0;
      if (o.adjust_lr_fn == AdjustLR::match_rms_adamw) c.lr = lr * o.optax.update_rms / kAdamWRMS;
    }
    c.decay = lr * o.weight_decay;
    c.nesterov = o.nesterov || o.optax.is_on;
    c.cautious = o.cautious_decay;
  }

  /// Moves the momentum `m`, and returns the direction to orthogonalise.
  template <class V, class T>
  static OPTIMCORE_DEVICE_INLINE V advance(V g, V& m, const Coefficients<T>& c) {
    m = c.momentum.of(m, g);                   // M = μ M + (1 - μ) G
    return c.nesterov ? c.ahead.of(m, g) : m;  // X = μ M + (1 - μ) G
  }

  /// What normalises a direction with this sum of squares. optax adds `eps` to the norm.
  static OPTIMCORE_DEVICE_INLINE double normalizer(double squares, double eps, bool adds_eps) {
    const double norm = adds_eps ? sqrt(squares) + eps : maximum(sqrt(squares), eps);
    return norm == 0 ? 0 : 1 / norm;
  }

  /// NorMuon: moves a row's statistic `v`, and returns the row's factor.
  static OPTIMCORE_DEVICE_INLINE double row_factor(const Options& o, double& v,
                                                   double mean_square) {
    const double beta = *o.normuon_beta;
    v = beta * v + (1 - beta) * mean_square;
    return 1 / (sqrt(v) + 1e-8);
  }

  /// What to subtract from weights `p`, whose direction `x` has its `lr_factor`.
  template <class V, class T>
  static OPTIMCORE_DEVICE_INLINE V finish(V p, V x, const Coefficients<T>& c) {
    const V decayed = c.cautious ? select(p * x < T(0), V(0), p) : p;
    return add_decay(c.lr * x, decayed, c.decay);
  }
};

}  // namespace optimcore::detail
