// Pinned host memory, for state and gradients that do not fit on the GPU.
#pragma once

#include <memory>

#include "core/check.h"

namespace optimcore::detail {

/// Zeros. Throws a std::bad_alloc that says what ran out.
std::shared_ptr<void> allocate_pinned(std::size_t bytes, Device gpu);

/// Whether the tensor lies in pinned host memory, whichever device it is said to be on.
bool is_pinned(const Tensor& tensor);

/// A tensor in pinned memory, as that GPU sees it. Any other is refused.
Tensor mapped(const Checker& check, Name name, Tensor tensor, Device gpu);

}  // namespace optimcore::detail
