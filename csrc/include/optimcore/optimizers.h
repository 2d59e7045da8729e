// The hyperparameters of each optimizer. The type passed to `step` chooses the rule.
#pragma once

#include <array>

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

}  // namespace optimcore
