// Norms. Results are float32 or float64 tensors on the inputs' device, and share no memory with
// them. Sums are within 1e-6 of the exact ones, and do not depend on the number of threads.
#pragma once

#include <span>
#include <vector>

#include "optimcore/context.h"
#include "optimcore/tensor.h"

namespace optimcore {

/// Writes the norm of all `tensors` together to the 0-d `out`. `ord` is above 0, or infinity.
void global_norm(std::span<const Tensor> tensors, const Tensor& out, double ord = 2,
                 const Context& context = {});

/// Writes the norm of each tensor to the 1-d `out`.
void tensor_norms(std::span<const Tensor> tensors, const Tensor& out, double ord = 2,
                  const Context& context = {});

/// The axes that each unit of a tensor spans.
struct UnitAxes {
  enum class Kind : std::uint8_t {
    /// All, if at most one is longer than 1. Else the first for ranks 2 and 3, and all but the
    /// last for ranks 4 and 5. Higher ranks are refused.
    by_rank,
    rest,    ///< All but the first. Ranks 0 and 1 are taken whole.
    listed,  ///< Those in `axes`. Negative ones count from the end.
  };

  Kind kind = Kind::by_rank;
  std::vector<int> axes = {};
};

/// Writes each unit's L2 norm all over that unit of `out`, which has `x`'s shape. It is float64 if
/// `x` is, and else float32. There is no reduce hook for this.
void unitwise_norm(const Tensor& x, const Tensor& out, const UnitAxes& axes = {},
                   const Context& context = {});

}  // namespace optimcore
