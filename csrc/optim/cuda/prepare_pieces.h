// The kernel that describes the pieces of optim/cuda/staging.h.
#pragma once

#include "optim/step_kernels.h"

namespace optimcore::detail {

/// Comes after `PrepareStep`, and gives each piece its staged scales and its own rounding noise.
template <class Rule>
struct PreparePieces : Decision {
  struct Piece {
    std::array<std::uint16_t*, kMomentCount<Rule>> scales;
    std::uint32_t entry;
    std::uint32_t first_index;  ///< In its tensor, modulo 2^32.
  };

  const Piece* pieces;
  const CompressedFor<Rule>* of_tensors;
  CompressedFor<Rule>* of_pieces;

  OPTIMCORE_DEVICE_INLINE void operator()(double /*total*/, std::uint32_t k) const {
    CompressedFor<Rule> own = of_tensors[pieces[k].entry];
    own.scales = pieces[k].scales;
    own.noise_key = with_first_index(own.noise_key, pieces[k].first_index);
    of_pieces[k] = own;
  }
};

}  // namespace optimcore::detail
