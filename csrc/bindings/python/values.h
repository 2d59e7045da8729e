// Reading hyperparameters: numbers, 0-d arrays, names and flags. The core checks their ranges.
#pragma once

#include <array>
#include <span>

#include "bindings/python/call.h"
#include "optimcore/norms.h"

namespace optimcore::bindings {

/// Reads the value now, waiting for the GPU if it is there.
double read_number(const Checker& check, py::handle value, Name name);

/// Leaves a floating-point value that is on the GPU there. The caller must hold `value`.
Scalar read_scalar(Call& call, py::handle value, Name name);

/// The position of a string among `names`.
std::size_t read_choice(const Checker& check, py::handle value, Name name,
                        std::span<const char* const> names);
/// None, "rest", an int or a sequence of ints.
UnitAxes read_axes(const Checker& check, py::handle value);
std::int64_t read_integer(const Checker& check, py::handle value, Name name);
bool read_flag(const Checker& check, py::handle value, Name name);

}  // namespace optimcore::bindings
