// Numbers that a compiler traces, and so are known only on the device when a step is launched.
#pragma once

#include <optional>
#include <vector>

#include "backend/kernel.h"
#include "backend/scalars.h"

namespace optimcore::detail {

/// It replaces a double in a group's options, which until then hold a valid placeholder.
struct TracedOption {
  std::uint32_t group, offset;
  Scalar value;
};

/// Only options that kernels alone read can be traced, and they are not checked.
struct Traced {
  std::vector<TracedOption> options;
  std::optional<Scalar> max_grad_norm;
  /// For rounding noise: the seed's low and high words, and then for each selected parameter the
  /// index of this shard's first element in the whole tensor.
  const std::uint32_t* noise_words = nullptr;
};

/// Comes before `PrepareStep`, and has an entry for each traced option.
struct FillInOptions : Decision {
  const TracedOption* traced;
  char* groups;
  std::size_t group_bytes;

  OPTIMCORE_DEVICE_INLINE void operator()(double /*total*/, std::uint32_t k) const {
    char* option = groups + traced[k].group * group_bytes + traced[k].offset;
    *reinterpret_cast<double*>(option) = read(traced[k].value);
  }
};

}  // namespace optimcore::detail
