// What operations throw. After a TypeError or a ValueError nothing has been written.
#pragma once

#include <stdexcept>

namespace optimcore {

/// An argument has the wrong dtype.
struct TypeError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

/// An argument has the wrong shape, device or value, or cannot be written to.
struct ValueError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

/// CUDA is unavailable, or reported a failure.
struct DeviceError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace optimcore
