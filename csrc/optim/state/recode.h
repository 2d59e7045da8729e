// Converting a moment from one encoding to another.
#pragma once

#include <optional>

#include "optimcore/context.h"

namespace optimcore::detail {

/// float32, float16 or bfloat16 values, or int8 codes with their scales.
struct EncodedTensor {
  Tensor values;
  std::optional<Tensor> scales = {};
};

/// Rounds to nearest. Codes are dense, and their blocks follow their own memory order, so that must
/// be the same if both sides have codes. `square` is as in `SlotSpec`.
void recode(const EncodedTensor& source, const EncodedTensor& target, bool square,
            const Context& context);

}  // namespace optimcore::detail
