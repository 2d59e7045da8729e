// What a Workspace keeps between calls.
#pragma once

#include <memory>
#include <vector>

#include "optim/step_plan.h"
#include "optimcore/context.h"

namespace optimcore {

struct Workspace::Contents {
  std::shared_ptr<void> memory;
  std::size_t bytes = 0;
  Device device;
  std::uint64_t stream = 0;    ///< The identity of the only stream that has used `memory`.
  std::vector<char> uploaded;  ///< What `memory` starts with, on CUDA.

  detail::StepPlan step;
};

}  // namespace optimcore
