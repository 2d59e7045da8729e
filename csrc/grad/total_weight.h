// The total weight of a weighted sum of gradients. It is kept beside the sums, so that the replays
// of a CUDA graph add to both.
#pragma once

#include <span>

#include "backend/kernel.h"
#include "optimcore/context.h"

namespace optimcore::detail {

/// It starts as zeros.
struct TotalWeight {
  double total, reciprocal;
};

struct AddWeight : Decision {
  TotalWeight* sum;
  double weight;

  OPTIMCORE_DEVICE_INLINE void operator()(double /*total*/, std::uint32_t /*entry*/) const {
    sum->total += weight;
    sum->reciprocal = sum->total > 0 ? 1 / sum->total : 0;
  }
};

/// `scale`, by the number at `on_device` if that is not null.
void scale(std::span<const Tensor> tensors, std::span<const Tensor> out, double factor,
           const double* on_device, const Context& context);

}  // namespace optimcore::detail
