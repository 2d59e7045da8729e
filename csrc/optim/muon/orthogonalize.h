// `orthogonalize`, for front ends that read its options through Muon's schema.
#pragma once

#include "optim/schema.h"

namespace optimcore::detail {

/// Of Muon's options, it uses those that `OrthogonalizeOptions` has.
void orthogonalize(std::span<const Tensor> matrices, std::span<const Tensor> out,
                   Hyperparameters group, const Context& context);

}  // namespace optimcore::detail
