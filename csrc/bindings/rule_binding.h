// A rule behind a common interface, with its hyperparameters read from Python.
#pragma once

#include <memory>
#include <span>

#include "bindings/call.h"
#include "optimcore/step.h"

namespace optimcore::bindings {

/// Hyperparameters come as an optimizer's dict, and for each group a list of dicts that override
/// it, later ones first in rank.
class RuleBinding {
 public:
  static std::unique_ptr<RuleBinding> named(const std::string& name);
  virtual ~RuleBinding() = default;

  virtual const char* name() const = 0;

  /// Checks one group's hyperparameters, and returns the moments that they need. `group` is for
  /// messages, as in `option_name`.
  virtual detail::MomentNames check(Call& call, const py::dict& defaults, py::handle overrides,
                                    std::size_t group) const = 0;

  virtual void step(Call& call, std::span<const Parameter> params, const py::dict& defaults,
                    const py::list& groups, const StepOptions& options) const = 0;
};

}  // namespace optimcore::bindings
