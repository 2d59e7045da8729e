// A step for callers who cannot combine shards inside a hook, but only between two calls.
#pragma once

#include "optimcore/step.h"

namespace optimcore::detail {

/// Of a rule with a trust ratio, under a reduce hook. The first part ends once the hook has seen
/// the sums, and the second starts with the hook supplying them. Each counts a step.
enum class Part : std::uint8_t { whole, first, second };

template <class Options>
void step_part(Part part, std::span<const Parameter> params, const std::vector<Options>& groups,
               const StepOptions& options, const Context& context);

}  // namespace optimcore::detail
