// Optimizers that own their state, over weights that the caller owns.
#pragma once

#include <memory>
#include <span>
#include <type_traits>
#include <vector>

#include "optimcore/step.h"

namespace optimcore {

/// It serves one thread at a time, and can be moved but not copied. The weights must outlive it.
template <class Options>
class Optimizer {
  static constexpr bool kHasModes = std::is_same_v<Options, AdamWScheduleFreeOptions>;

 public:
  /// The state comes from `context.allocate`, or else from `new` or `cudaMalloc`. The context
  /// serves every step. Throws as `step` does, and std::bad_alloc.
  explicit Optimizer(std::span<const Tensor> weights, const Options& options = {},
                     Context context = {});
  /// `membership` has each weight's group.
  Optimizer(std::span<const Tensor> weights, std::vector<Options> groups,
            std::span<const std::size_t> membership, Context context = {});

  /// `grads` pair with the weights. One that is an empty `Tensor{}` leaves its weight alone.
  void step(std::span<const Tensor> grads, StepOptions options = {});
  /// Clears all state and counts, and starts any averages again from the weights.
  void reset();

  /// A schedule-free optimizer starts in `Mode::train`, and refuses to step in `Mode::eval`.
  void train()
    requires kHasModes;
  void eval()
    requires kHasModes;

  /// May be changed between steps. The next step refuses options that need other state.
  Options& options(std::size_t group = 0) { return groups_.at(group); }
  Context& context() { return context_; }
  /// Views of each weight's state, to save, to load, or to read its average. What is offloaded is
  /// on the CPU, so wait for the stream before using it there.
  std::span<const Parameter> parameters() const { return params_; }
  /// The groups' scalars, as in `StepOptions`, if the rule has any. Save and load them too.
  const std::optional<Tensor>& group_state() const { return group_state_; }
  /// The steps applied, on the weights' device.
  std::int64_t* step_count() const { return step_count_; }

 private:
  std::vector<Options> groups_;
  std::vector<Parameter> params_;
  Context context_;
  std::unique_ptr<Workspace> workspace_ = std::make_unique<Workspace>();
  std::shared_ptr<void> memory_, pinned_memory_;
  Tensor block_, pinned_block_;
  std::int64_t* step_count_ = nullptr;
  std::optional<Tensor> group_state_;
  Mode mode_ = Mode::train;
};

}  // namespace optimcore
