// What schedule-free AdamW decides beside `PrepareStep`.
#pragma once

#include "optim/rules/schedule_free.h"
#include "optim/step_kernels.h"

namespace optimcore::detail {

/// Comes after `PrepareStep`, and counts the step in each group.
struct AdvanceGroups : Decision {
  ClipDecision clip;
  Groups<AdamWScheduleFreeOptions> groups;

  OPTIMCORE_DEVICE_INLINE void operator()(double /*squares*/, std::uint32_t /*entry*/) const {}
  OPTIMCORE_DEVICE_INLINE void report(double squares) const {
    if (clip.skips(squares)) return;
    for (std::uint32_t g = 0; g < groups.count; ++g) AdamWScheduleFree::advance(groups, g);
  }
};

/// Takes the place of both, to switch the weights' `Mode`.
struct PrepareSwitch : Decision {
  PrepareStep<AdamWScheduleFree> step;
  bool to_eval;

  OPTIMCORE_DEVICE_INLINE void operator()(double /*total*/, std::uint32_t entry) const {
    const ParameterMetadata param = step.params[entry];
    auto& own = step.coefficients[entry];
    own.idle = param.count == nullptr || *param.count == 0;
    if (own.idle) return;
    own.values.fill(step.entries[entry].dtype[kWeight], [&](auto& c) {
      c.grad.set(0);
      c.average_share = 0;
      AdamWScheduleFree::prepare_switch(c.rule, step.groups.options[param.group], to_eval);
    });
    step.describe_storage(entry, *param.count);
    if (step.compressed != nullptr) step.compressed[entry].stochastic = false;
  }
};

}  // namespace optimcore::detail
