// Reading hyperparameters: numbers, 0-d arrays, pairs and flags. The core checks their ranges.
#pragma once

#include <array>
#include <span>

#include "bindings/python/call.h"
#include "optimcore/norms.h"
#include "optimcore/optimizers.h"

namespace optimcore::bindings {

/// Reads the value now, waiting for the GPU if it is there.
double read_number(const Checker& check, py::handle value, Name name);

/// Leaves a floating-point value that is on the GPU there. The caller must hold `value`.
Scalar read_scalar(Call& call, py::handle value, Name name);

/// Fills `numbers` from a sequence. An error says that it must be what is `wanted`.
void read_numbers(const Checker& check, py::handle value, Name name, const char* wanted,
                  std::span<double> numbers);
/// A pair, whose first may be None.
AdafactorEps read_adafactor_eps(const Checker& check, py::handle value, Name name);
/// "polar_express", three numbers, or a sequence with three for each step.
NSCoefficients read_ns_coefficients(const Checker& check, py::handle value, Name name);
/// A number of equal parts, or a sequence of their sizes.
RowSplit read_row_split(const Checker& check, py::handle value, Name name);
/// The position of a string among `names`.
std::size_t read_choice(const Checker& check, py::handle value, Name name,
                        std::span<const char* const> names);
/// None, "rest", an int or a sequence of ints.
UnitAxes read_axes(const Checker& check, py::handle value);
std::int64_t read_integer(const Checker& check, py::handle value, Name name);
bool read_flag(const Checker& check, py::handle value, Name name);

}  // namespace optimcore::bindings
