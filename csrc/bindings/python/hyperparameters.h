// Reading a group's dict into a rule's options, and describing slots to Python.
#pragma once

#include "bindings/python/call.h"
#include "optim/schema.h"

namespace optimcore::bindings {

using detail::Hyperparameters;
using detail::Schema;

/// What a dict may hold beside hyperparameters.
enum class OtherKeys : std::uint8_t { refused, ignored };

/// `group` with the values that the dict has. Messages name it by `label`, as in `option_name`.
Hyperparameters read_group(Call& call, Hyperparameters group, py::handle values,
                           std::size_t label = Name::kWhole, OtherKeys others = OtherKeys::refused);

/// The rule's defaults with those values, validated.
Hyperparameters checked_group(Call& call, const Schema& schema, py::handle values,
                              std::size_t label = Name::kWhole,
                              OtherKeys others = OtherKeys::refused);

/// An option of a rule that is written in Python, and the way back.
detail::OptionValue read_option(const Checker& check, py::handle given, Name name, bool is_static);
py::object to_python(const detail::OptionValue& value);

/// Reads and checks the options that hold for all groups.
StepOptions read_shared(const Checker& check, py::handle values);

/// A slot's key in a torch optimizer's state. int8 moments get keys of their own, or torch's
/// optimizers would take codes for values. It is interned, so a step finds it by its address.
py::handle torch_key(const detail::StateSlot& slot);

/// The fields of optimcore.state.slots.Slot, for each.
py::list describe(const detail::Slots& slots);

}  // namespace optimcore::bindings
