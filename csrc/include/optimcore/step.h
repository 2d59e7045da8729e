// The optimizer step: unscale, check, clip and update a list of parameters.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "optimcore/context.h"
#include "optimcore/optimizers.h"
#include "optimcore/tensor.h"

namespace optimcore {

inline constexpr int kMaxMoments = 3;

/// The elements, in their weight's memory order, that share a scale in int8 state.
inline constexpr int kStateBlock = 32;

/// One tensor of state. Unless `StateSpec` says otherwise it has its parameter's shape, in any
/// layout, and starts as zeros.
struct Slot {
  const char* name;
  DType dtype;
};

/// The state that one parameter needs, laid out as in `Parameter`.
struct StateSpec {
  std::array<std::optional<Slot>, kMaxMoments> moments;
  std::optional<Slot> master;  ///< What a 16-bit weight lacks of its float32 value.
  /// For each int8 moment, which must be dense in its weight's axis order: a contiguous, 1-d
  /// tensor with an entry for every block, the last of which may be short.
  std::array<std::optional<Slot>, kMaxMoments> scales;
  std::optional<Slot> ema;  ///< It starts as a copy of the weight.
  /// Each is row-major and aligned, and 0-d unless the rule's options say otherwise.
  std::vector<std::optional<Slot>> scalars = {};
  /// Not the parameter's own, but its group's: the columns of `StepOptions::group_state`.
  std::vector<Slot> group_scalars = {};
};

/// Under Muon and Adafactor, whose state depends on a weight's shape, this is for a matrix.
template <class Options>
StateSpec state_spec(const Options& options, DType weight);

/// The same for a weight of this shape.
template <class Options>
StateSpec state_spec(const Options& options, DType weight, const Dims& shape);

/// A weight with its gradient and state, all on one device. A step is fastest when they are
/// dense and share an axis order.
struct Parameter {
  Tensor value;
  std::optional<Tensor> grad =
      {};  ///< Never written. Without one, nothing here is read or changed.
  std::array<std::optional<Tensor>, kMaxMoments> moments = {};
  std::optional<Tensor> master = {};
  std::int64_t* step = nullptr;  ///< Steps applied to this weight, from 0, on its device.
  std::size_t group = 0;         ///< Which hyperparameters it takes.
  std::array<std::optional<Tensor>, kMaxMoments> scales = {};
  std::optional<Tensor> ema = {};
  std::vector<std::optional<Tensor>> scalars = {};
};

/// What holds for all parameters of a step. Results are written on the parameters' device.
struct StepOptions {
  /// Clip by the L2 norm of all gradients, after unscaling. It must be above 0.
  std::optional<double> max_grad_norm = {};
  /// Change nothing if that norm is NaN or infinite.
  bool skip_nonfinite = false;
  /// Divide the gradients by this.
  std::optional<Scalar> grad_scale = {};
  /// The unscaled norm, if the caller has it; it is then not measured.
  std::optional<Scalar> grad_norm = {};
  /// Change nothing unless this is zero.
  std::optional<Scalar> skip_if = {};
  /// Rounding noise depends on this, on a parameter's step, and on an element's index and value.
  std::uint64_t seed = 0;

  /// Receives the norm before clipping: 0-d, float32 or float64.
  std::optional<Tensor> norm_out = {};
  /// Receives whether the step was skipped.
  bool* skipped_out = nullptr;
  /// Incremented unless the step is skipped.
  std::int64_t* step_count = nullptr;

  /// For a rule with group scalars: float64, with a row for each group. It starts as zeros.
  std::optional<Tensor> group_state = {};
};

/// Takes one step. `Options` is a type from optimizers.h. Results do not depend on the number of
/// threads. Throws TypeError or ValueError, before any write, for an invalid argument; that
/// includes a weight or state tensor that is read-only or shares memory with another tensor.
template <class Options>
void step(std::span<const Parameter> params, const std::vector<Options>& groups,
          const StepOptions& options = {}, const Context& context = {});

/// The same, for a single group.
template <class Options>
void step(std::span<const Parameter> params, const Options& group, const StepOptions& options = {},
          const Context& context = {}) {
  step(params, std::vector<Options>{group}, options, context);
}

/// A schedule-free optimizer's weights hold the point where it needs gradients, or its average.
enum class Mode : std::uint8_t { train, eval };

/// Moves weights that are in the other mode `to` this one. It needs no gradients. The caller keeps
/// track of the mode, and must not step in `Mode::eval`.
void switch_mode(std::span<const Parameter> params,
                 const std::vector<AdamWScheduleFreeOptions>& groups, Mode to,
                 const Context& context = {});

}  // namespace optimcore
