// The part of a step that is the same for every rule: checking its tensors, and listing its work.
#pragma once

#include <span>
#include <vector>

#include "core/aliasing.h"
#include "core/tensor_list.h"
#include "optim/state.h"
#include "optim/step_kernels.h"

namespace optimcore::detail {

/// A plan that is used again costs little, if only the gradients' addresses have changed.
class StepPlan {
 public:
  /// `needs` has an entry for each group.
  void update(Checker& check, std::span<const Parameter> params, std::span<const Needs> needs,
              const StepOptions& options);

  /// A caller's promise, for one update, that nothing else in `params` has changed since the last.
  bool known_unchanged = false;

  TensorList<kStepOperands> work;
  std::vector<Member> members;
  std::vector<NarrowMember> narrow_members;  ///< Empty in a plain step.

 private:
  bool follow_gradients(std::span<const Parameter> params);
  bool is_clear(Interval span) const;
  void list_work(Checker& check, AliasCheck& aliasing, std::span<const Parameter> params,
                 std::span<const Needs> needs);

  void list_narrow(Checker& check, std::size_t i, const Parameter& param, const StateSpec& spec);

  bool valid_ = false;
  /// All that the plan depends on but those addresses.
  std::vector<std::uint64_t> needs_signature_, params_signature_;
  IntervalSet written_;
  std::vector<Interval> gradients_;
};

}  // namespace optimcore::detail
