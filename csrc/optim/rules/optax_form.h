// Where optax's formulas differ from torch's. Only optimcore.jax sets these options.
#pragma once

#include "backend/scalars.h"
#include "optimcore/optimizers.h"

namespace optimcore::detail {

/// Each rule reads those that apply to it. All zeros mean torch's form, and that is what follows
/// the public options in a `Hyperparameters`.
struct OptaxForm {
  enum class FirstMoment : std::uint8_t { as_state, float32, bfloat16 };

  double eps_root = 0;       ///< Is added to a second moment before its root is taken.
  double threshold = 0;      ///< RAdam: the least ρ at which it divides by that.
  double initial_scale = 0;  ///< RMSprop: where its second moment starts.
  double update_rms = 0;     ///< Muon: in place of the 0.2 of `match_rms_adamw`.
  bool is_on = false;        ///< For the differences that have no number of their own.
  bool nesterov = false;
  bool bias_correction = false;  ///< RMSprop
  FirstMoment mu_dtype = FirstMoment::as_state;

  /// Their names have a dot, so that no other front end can spell them.
  void fields(auto&& field) const {
    field("optax.eps_root", eps_root, kNonNegative);
    field("optax.threshold", threshold, kFinite);
    field("optax.initial_scale", initial_scale, kNonNegative);
    field("optax.update_rms", update_rms, kNonNegative);
    field("optax.is_on", is_on);
    field("optax.nesterov", nesterov);
    field("optax.bias_correction", bias_correction);
    field("optax.mu_dtype", mu_dtype, std::array{"as_state", "float32", "bfloat16"});
  }
};

template <class PublicOptions>
struct WithOptax : PublicOptions {
  OptaxForm optax = {};
};

template <class Options>
concept HasOptaxForm = requires(Options o) { o.optax; };

}  // namespace optimcore::detail
