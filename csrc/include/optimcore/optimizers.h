// The hyperparameters of each optimizer. The type passed to `step` chooses the rule.
#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <optional>

#include "optimcore/short_list.h"
#include "optimcore/tensor.h"

namespace optimcore {

/// The class that owns its state, in optimizer.h. Each rule's options are followed by its alias.
template <class Options>
class Optimizer;

/// How a 16-bit weight takes its update: by way of its exact float32 value, or by rounding.
enum class WeightUpdate : std::uint8_t { master, stochastic, nearest };

/// What moments are stored as. The compressed ones are rounded stochastically. float64 weights
/// always keep float64 moments.
enum class StateDType : std::uint8_t { float32, bfloat16, int8 };

/// Where a GPU weight's moments, master and average live: with it, or in pinned host memory. The
/// GPU does the arithmetic either way, so the results are the same.
enum class Offload : std::uint8_t { none, state };

/// What is kept beside a weight, under any rule.
struct Storage {
  WeightUpdate weight_update = WeightUpdate::master;
  StateDType state_dtype = StateDType::float32;
  /// Also keep the average `e = ema_decay * e + (1 - ema_decay) * weight`.
  std::optional<double> ema_decay = {};
  Offload offload = Offload::none;
};

/// Adam, with weight decay added to the gradient.
/// Moments: `exp_avg`, `exp_avg_sq` and, with `amsgrad`, `max_exp_avg_sq`. With `amsgrad` the last
/// two are never coarser than bfloat16.
struct AdamOptions {
  Scalar lr = 1e-3;
  std::array<double, 2> betas = {0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 0;
  bool amsgrad = false;
  bool maximize = false;
  Storage storage = {};
};
using Adam = Optimizer<AdamOptions>;

/// Adam, with weight decay applied to the weight. Moments as for Adam.
struct AdamWOptions {
  Scalar lr = 1e-3;
  std::array<double, 2> betas = {0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 0.01;
  bool amsgrad = false;
  bool maximize = false;
  Storage storage = {};
};
using AdamW = Optimizer<AdamWOptions>;

/// Adam with Nesterov momentum. Moments: `exp_avg` and `exp_avg_sq`. Scalars: `mu_product`.
struct NAdamOptions {
  Scalar lr = 2e-3;
  std::array<double, 2> betas = {0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 0;
  double momentum_decay = 4e-3;
  bool decoupled_weight_decay = false;
  bool maximize = false;
  Storage storage = {};
};
using NAdam = Optimizer<NAdamOptions>;

/// Adam with a rectified step size. Moments: `exp_avg` and `exp_avg_sq`.
struct RAdamOptions {
  Scalar lr = 1e-3;
  std::array<double, 2> betas = {0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 0;
  bool decoupled_weight_decay = false;
  bool maximize = false;
  Storage storage = {};
};
using RAdam = Optimizer<RAdamOptions>;

/// Stochastic gradient descent. Moments: with `momentum`, `momentum_buffer`.
struct SGDOptions {
  Scalar lr = 1e-3;
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;
  bool nesterov = false;
  bool maximize = false;
  Storage storage = {};
};
using SGD = Optimizer<SGDOptions>;

/// The sign of a momentum. Moments: `exp_avg`.
struct LionOptions {
  Scalar lr = 1e-4;
  std::array<double, 2> betas = {0.9, 0.99};
  double weight_decay = 0;
  bool maximize = false;
  Storage storage = {};
};
using Lion = Optimizer<LionOptions>;

/// Moments: `square_avg`; with `momentum`, `momentum_buffer`; if `centered`, `grad_avg`.
/// `centered` subtracts the first and the last, so it keeps both uncompressed.
struct RMSpropOptions {
  Scalar lr = 1e-2;
  double alpha = 0.99;
  double eps = 1e-8;
  double weight_decay = 0;
  double momentum = 0;
  bool centered = false;
  bool maximize = false;
  Storage storage = {};
};
using RMSprop = Optimizer<RMSpropOptions>;

/// Moments: `sum`, in which the first step takes a zero for `initial_accumulator_value`.
struct AdagradOptions {
  Scalar lr = 1e-2;
  double lr_decay = 0;
  double weight_decay = 0;
  double initial_accumulator_value = 0;
  double eps = 1e-10;
  bool maximize = false;
  Storage storage = {};
};
using Adagrad = Optimizer<AdagradOptions>;

/// AdamW with a second, slow average of the gradient, of which `alpha` times is added to the first.
/// Moments: `exp_avg`, `exp_avg_sq` and `exp_avg_slow`, which is never coarser than bfloat16.
struct AdEMAMixOptions {
  Scalar lr = 1e-3;
  std::array<double, 3> betas = {0.9, 0.999, 0.9999};
  double alpha = 5;
  /// The steps over which `alpha`, and the slow average's half-life, rise to their values.
  std::optional<double> t_alpha = {}, t_beta3 = {};
  double eps = 1e-8;
  double weight_decay = 0.01;
  bool maximize = false;
  Storage storage = {};
};
using AdEMAMix = Optimizer<AdEMAMixOptions>;

/// AdamW that averages its iterates in place of a schedule. Evaluate it only after `switch_mode` or
/// `Optimizer::eval`. It refuses `WeightUpdate::nearest` for 16-bit weights.
/// Moments: `exp_avg_sq` and `z`, which is never compressed.
/// Group scalars: `k`, `weight_sum`, `lr_max` and `scheduled_lr`.
struct AdamWScheduleFreeOptions {
  Scalar lr = 2.5e-3;
  std::array<double, 2> betas = {0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 0;
  double warmup_steps = 0;
  double r = 0;
  double weight_lr_power = 2;
  bool maximize = false;
  Storage storage = {};
};
using AdamWScheduleFree = Optimizer<AdamWScheduleFreeOptions>;

/// Adam that estimates its own step size `d`, from all weights together. All groups must have the
/// same `betas`, `beta3`, `decouple`, `use_bias_correction`, `d0`, `d_coef` and `growth_rate`, and
/// each `lr` must be the same or 0.
/// Moments: `exp_avg`, unless `betas[0]` is 0, and `exp_avg_sq`.
/// Scalars: `s` and `p0`, in the weight's shape, or 1-d with every `slice_p`-th of its elements.
/// Group scalars: `d`, `d_max`, `d_numerator`, `d_denom`, `d_hat` and `k`.
struct ProdigyOptions {
  Scalar lr = 1.0;
  std::array<double, 2> betas = {0.9, 0.999};
  std::optional<double> beta3 = {};  ///< Unset, it is the root of `betas[1]`.
  double eps = 1e-8;
  double weight_decay = 0;
  bool decouple = true;
  bool use_bias_correction = false;
  bool safeguard_warmup = false;
  double d0 = 1e-6;
  double d_coef = 1;
  double growth_rate = std::numeric_limits<double>::infinity();
  std::int64_t slice_p = 1;
  bool maximize = false;
  Storage storage = {};
};
using Prodigy = Optimizer<ProdigyOptions>;

/// The least root mean squares that PyTorch's Adafactor assumes.
struct AdafactorEps {
  std::optional<double> gradient = {};  ///< Unset, it is the epsilon of float32, or of float64.
  double weight = 1e-3;
};

/// PyTorch's Adafactor. Scalars: `row_var` and `col_var`, in the weight's shape with 1 for its last
/// axis, and for the one before; or, for a weight of rank 0 or 1, `variance` in its own shape.
struct AdafactorOptions {
  Scalar lr = 1e-2;
  double beta2_decay = -0.8;
  AdafactorEps eps = {};
  double d = 1;
  double weight_decay = 0;
  bool maximize = false;
  Storage storage = {};
};
using Adafactor = Optimizer<AdafactorOptions>;

/// The Adafactor of Hugging Face's transformers. Moments: with `beta1`, `exp_avg`.
/// Scalars: those of `AdafactorOptions` and, with `scale_parameter`, the 0-d `RMS`.
struct TransformersAdafactorOptions {
  Scalar lr = 1e-3;  ///< Not used with `relative_step`.
  std::array<double, 2> eps = {1e-30, 1e-3};
  double clip_threshold = 1;
  double decay_rate = -0.8;
  std::optional<double> beta1 = {};
  double weight_decay = 0;
  bool scale_parameter = true;
  bool relative_step = true;
  bool warmup_init = false;
  bool maximize = false;
  Storage storage = {};
};
using TransformersAdafactor = Optimizer<TransformersAdafactorOptions>;

/// Which tensors take a trust ratio: all, those with weight decay, or none.
enum class Adapt : std::uint8_t { always, decayed, never };

/// Adam's direction `u`, scaled for each tensor by `min(|p| / |u|, max_trust_ratio)`.
/// Moments: `exp_avg` and, with `use_adam`, `exp_avg_sq`.
struct LAMBOptions {
  Scalar lr = 1e-3;
  std::array<double, 2> betas = {0.9, 0.999};
  double eps = 1e-6;
  double weight_decay = 0.01;
  double max_trust_ratio = 10;  ///< Infinity for no cap.
  Adapt adapt = Adapt::always;
  bool use_adam = true;  ///< If false, `u` is plain momentum.
  bool maximize = false;
  Storage storage = {};
};
using LAMB = Optimizer<LAMBOptions>;

enum class LARSVariant : std::uint8_t { timm, optax };

/// SGD with momentum, scaled for each tensor by a ratio of its weight's and gradient's norms.
/// Moments: with `momentum`, `momentum_buffer` (timm) or `trace` (optax).
struct LARSOptions {
  Scalar lr = 0.1;
  double momentum = 0.9;
  double weight_decay = 1e-4;
  double trust_coefficient = 1e-3;
  double eps = 1e-8;
  bool nesterov = false;
  Adapt adapt = Adapt::always;
  bool trust_clip = false;
  LARSVariant variant = LARSVariant::timm;
  bool maximize = false;
  Storage storage = {};
};
using LARS = Optimizer<LARSOptions>;

/// The (a, b, c) of Muon's Newton-Schulz steps, `X = a X + (b A + c A^2) X` with `A = X X^T`.
struct NSCoefficients {
  using Triple = std::array<double, 3>;

  Triple every_step = {3.4445, -4.775, 2.0315};
  /// If not empty, one for each step, in place of `every_step` and `ns_steps`.
  ShortList<Triple> each_step = {};

  /// The five steps of Amsel et al., "The Polar Express", with a safety factor of 1.05.
  static NSCoefficients polar_express();
  bool operator==(const NSCoefficients&) const = default;
};

/// How Muon cuts a tensor's rows into separate matrices.
struct RowSplit {
  std::int64_t equal_parts = 1;
  ShortList<std::int64_t> sizes = {};  ///< If not empty, in place of `equal_parts`.

  bool operator==(const RowSplit&) const = default;
};

/// Muon's factor on the learning rate: `sqrt(max(1, rows / columns))`,
/// `0.2 sqrt(max(rows, columns))` or `sqrt(rows / columns)`.
enum class AdjustLR : std::uint8_t { original, match_rms_adamw, spectral_unclamped };

/// Orthogonalised momentum for matrices, and AdamW for all else. On the CPU it needs
/// `Context::multiply`. A matrix has the moment `momentum_buffer` and, with `normuon_beta`, the
/// scalars `second_momentum_buffer`: one for each row, in its shape with 1 for each column axis.
struct MuonOptions {
  Scalar lr = 1e-3;
  double weight_decay = 0.1;
  double momentum = 0.95;
  bool nesterov = true;
  NSCoefficients ns_coefficients = {};
  double eps = 1e-7;
  std::int64_t ns_steps = 5;
  AdjustLR adjust_lr_fn = AdjustLR::original;
  /// Unset, it goes by each tensor's rank. False sends all to AdamW, and true refuses vectors.
  std::optional<bool> use_muon = {};
  std::array<double, 2> adamw_betas = {0.9, 0.95};
  double adamw_eps = 1e-8;
  /// The leading axes that index separate matrices. The next one is the rows, and the others are
  /// the columns. Unset, it is 0, but tensors of rank 3 are refused.
  std::optional<std::int64_t> batch_axes = {};
  RowSplit split = {};
  std::optional<double> normuon_beta = {};
  bool cautious_decay = false;
  bool maximize = false;
  Storage storage = {};
  /// The weights are stored as [in, out]: the scale, `split` and NorMuon swap rows and columns.
  bool transposed = false;
};
using Muon = Optimizer<MuonOptions>;

}  // namespace optimcore
