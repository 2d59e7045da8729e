// Checking a rule's hyperparameters.
#pragma once

#include "core/check.h"

namespace optimcore::detail {

/// How messages name a hyperparameter of group `group`, which is `Name::kWhole` for a lone one.
inline Name option_name(std::size_t group, const char* field) {
  return group == Name::kWhole ? Name{field} : Name{"groups", group, field};
}

/// Calls `field` for each of the rule's hyperparameters, and for those that all rules have.
template <class Rule, class Field>
void each_field(typename Rule::Options& options, Field&& field) {
  Rule::fields(options, field);
  field("weight_update", options.storage.weight_update,
        std::array{"master", "stochastic", "nearest"});
  field("state_dtype", options.storage.state_dtype, std::array{"float32", "bfloat16", "int8"});
  field("ema_decay", options.storage.ema_decay, kFraction);
}

struct FieldCheck {
  Checker& check;
  std::size_t group;

  void operator()(const char* field, double value, Range range) const {
    check.number(option_name(group, field), value, range);
  }
  void operator()(const char* field, const std::array<double, 2>& pair, Range range) const {
    for (const double value : pair) (*this)(field, value, range);
  }
  void operator()(const char* field, const std::optional<double>& value, Range range) const {
    if (value) (*this)(field, *value, range);
  }
  void operator()(const char* field, Scalar& scalar, Range range) const {
    // A schedule that decays to zero can miss it by its own rounding.
    if (!scalar.device.is_cuda() && is_floating(scalar.dtype) && read(scalar) < 0 &&
        read(scalar) > -1e-9)
      scalar = 0.0;
    scalar = check.scalar(option_name(group, field), scalar, range);
  }
  template <class Choice, std::size_t kCount>
  void operator()(const char* field, Choice choice,
                  const std::array<const char*, kCount>& /*names*/) const {
    if (static_cast<std::size_t>(choice) < kCount) return;
    check.fail(option_name(group, field), "must be one of its enumerators");
  }
  void operator()(const char* /*field*/, bool /*flag*/) const {}
};

/// Returns the options as kernels take them: checked, and with no pointer into host memory.
template <class Rule>
typename Rule::Options checked(Checker& check, typename Rule::Options options, std::size_t group) {
  each_field<Rule>(options, FieldCheck{check, group});
  if constexpr (requires { Rule::conflict(options); }) {
    if (const char* conflict = Rule::conflict(options)) {
      check.fail(group == Name::kWhole ? Name{"the hyperparameters"} : Name{"groups", group},
                 std::string("cannot be used: ") + conflict);
    }
  }
  return options;
}

}  // namespace optimcore::detail
