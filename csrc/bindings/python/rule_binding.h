// A rule behind a common interface, holding the hyperparameters of each group.
#pragma once

#include <memory>
#include <span>

#include "bindings/python/call.h"
#include "optim/state.h"
#include "optim/step.h"

namespace optimcore::bindings {

class RuleBinding {
 public:
  static std::unique_ptr<RuleBinding> named(std::string_view name);
  virtual ~RuleBinding() = default;

  virtual const char* name() const = 0;
  /// Whether it needs the norms of whole tensors.
  virtual bool takes_norms() const = 0;

  /// What a dict may hold beside hyperparameters.
  enum class Others : std::uint8_t { refused, ignored };

  /// Starts again, with `groups` groups that all have these values.
  virtual void reset(Call& call, std::size_t groups, const py::dict& defaults) = 0;
  /// Overrides some of a group's values. Messages name it by `label`, as in `option_name`.
  virtual void read(Call& call, std::size_t group, py::handle values, std::size_t label,
                    Others others) = 0;
  virtual void check(Checker& check, std::size_t group, std::size_t label) const = 0;
  virtual detail::Needs needs(std::size_t group) const = 0;

  /// All groups as plain numbers, and back, with one learning rate and storage for all. These need
  /// no GIL.
  virtual std::vector<double> pack() = 0;
  virtual void unpack(std::span<const double> numbers, const Scalar& lr,
                      const Storage& storage) = 0;

  virtual void step(detail::Part part, std::span<const Parameter> params,
                    const StepOptions& options, const Context& context) const = 0;
};

/// Reads and checks the options that hold for all groups.
StepOptions read_shared(const Checker& check, py::handle values);

/// Takes a step, and answers with the norm, if any option needs it, and whether it was skipped.
class StepAnswers {
 public:
  py::tuple step(Call& call, const RuleBinding& rule, std::span<const Parameter> params,
                 StepOptions options);

 private:
  Result never_skipped_;  ///< The answer of every step that cannot skip.
};

}  // namespace optimcore::bindings
