// What a step checks before it writes anything.
#pragma once

#include "optim/clip_decision.h"
#include "optim/engine.h"

namespace optimcore::detail {

void check_weight_and_gradient(Checker& check, AliasCheck& aliasing, std::size_t position,
                               const ParameterRecord& param);

/// Checks each tensor of state against its slot, and leaves views of them in `state`.
void check_state(Checker& check, AliasCheck& aliasing, std::size_t position,
                 const ParameterRecord& param, const Placement* placement,
                 std::vector<Tensor>& state);

/// Returns its address.
double* checked_group_scalar(Checker& check, AliasCheck& aliasing, Name name,
                             const CachedTensor& cached);

/// Notes the places that a step reports to.
void add_results(Checker& check, AliasCheck& aliasing, const StepOptions& options);

ClipDecision checked_clip(Checker& check, const StepOptions& options);

}  // namespace optimcore::detail
