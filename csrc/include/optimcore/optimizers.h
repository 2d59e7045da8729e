// The hyperparameters of each optimizer. The type passed to `step` chooses the rule.
#pragma once

#include <array>
#include <cstdint>

#include "optimcore/tensor.h"

namespace optimcore {

/// Adam, with weight decay added to the gradient.
/// Moments: `exp_avg`, `exp_avg_sq` and, with `amsgrad`, `max_exp_avg_sq`.
struct AdamOptions {
  Scalar lr = 1e-3;
  std::array<double, 2> betas = {0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 0;
  bool amsgrad = false;
  bool maximize = false;
};

/// Adam, with weight decay applied to the weight. Moments as for Adam.
struct AdamWOptions {
  Scalar lr = 1e-3;
  std::array<double, 2> betas = {0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 0.01;
  bool amsgrad = false;
  bool maximize = false;
};

/// Stochastic gradient descent. Moments: with `momentum`, `momentum_buffer`.
struct SGDOptions {
  Scalar lr = 1e-3;
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;
  bool nesterov = false;
  bool maximize = false;
};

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
};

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
};

}  // namespace optimcore
