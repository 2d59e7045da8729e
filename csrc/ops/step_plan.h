// The part of a step that is the same for every rule: checking it, and listing its work.
#pragma once

#include <span>
#include <vector>

#include "kernels/step.h"
#include "ops/check.h"
#include "ops/worklist.h"

namespace optimcore::detail {

StateSpec state_spec_for(const MomentNames& moments, DType weight);

struct StepPlan {
  Worklist<kStepOperands> work;
  std::vector<Member> members;
  Verdict verdict;
  bool measures;  ///< Whether the gradients' norm has to be measured.
};

/// `moments` holds, for each group, those that its options need.
StepPlan plan_step(Checker& check, std::span<const Parameter> params,
                   std::span<const MomentNames> moments, const StepOptions& options);

}  // namespace optimcore::detail
