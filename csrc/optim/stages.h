// What the engine asks of a rule: to list its tensors, and to plan and launch its passes.
#pragma once

#include <span>

#include "core/executor.h"
#include "optim/clip_decision.h"
#include "optim/engine.h"
#include "optim/tracking/tracker.h"

namespace optimcore::detail {

/// One parameter of a step. The engine has checked all of it.
struct ParameterTensors {
  const Checker& check;
  std::uint32_t position;  ///< In the optimizer's whole list.
  std::uint32_t group;
  const Tensor& weight;
  const Tensor& grad;
  const Tensor* update;  ///< If not null, this receives the change and the weight stays.
  const Slots& slots;
  std::span<const Tensor> state;  ///< One for each slot.
  const Placement* placement;
  const StateDeclaration& declaration;  ///< Of its group.
  bool grad_is_pinned;                  ///< It lies on the host, where the GPU can read it.
};

/// What changes from one step to the next.
struct StepInputs {
  const Checker& check;
  std::span<const Hyperparameters> groups;  ///< Some may be another rule's.
  ClipDecision clip;
  std::uint64_t seed;
  const std::vector<double*>& group_statistics;  ///< For each group, one for each of the rule's.
  const Traced& traced;
  NormTracker& tracker;  ///< It must follow every pass that moves weights.
};

/// For a rule that needs more of other ranks' shards than the totals of a reduce hook.
inline void require_exchange_for_shards(const Executor& executor, const StepInputs& inputs) {
  if (!executor.communicator().has_shards() || executor.communicator().can_exchange()) return;
  inputs.check.fail({"context.reduce"},
                    "is for shards, but this rule needs whole matrices. If they are whole, pass "
                    "the norm of all ranks as grad_norm");
}

class Stages {
 public:
  virtual ~Stages() = default;

  /// Starts the tables again. They then get one entry for each parameter of the step, in order.
  virtual void clear(std::size_t expected) = 0;
  /// Returns whether the entry is dense (backend/multi_tensor.h). It may still refuse it.
  virtual bool add(const ParameterTensors& param) = 0;
  /// For a parameter that has no gradient, or follows another rule.
  virtual void add_idle() = 0;
  virtual void move_gradient(std::size_t entry, void* data) = 0;
  virtual void count_kernels(StepStatistics& statistics) const = 0;

  /// Declares tables and scratch, and may still refuse the step. Once the executor has committed,
  /// `run` launches the passes.
  virtual void plan(Executor& executor, const StepInputs& inputs) = 0;
  /// `squares` has each gradient's sum of squares, or is null if no option needs the norm.
  virtual void run(Executor& executor, const double* squares, const Task& task) = 0;
};

}  // namespace optimcore::detail
