// Both passes of a trust-ratio rule in one launch, for tensors that fit on chip.
//
// A block keeps its tile of the direction in shared memory, waits for the ratio, which the
// tensor's last block works out, and then moves its tile of the weight. Nothing can promise that
// a tensor's blocks run together, as other streams take multiprocessors too. So the wait is short
// and bounded: a block that gives up puts its tile on a list, and a second launch finishes those
// from memory, to the same bits. No block ever depends on another to make progress.
#pragma once

#include "backend/cuda/tuning.h"
#include "optim/trust_kernels.h"

namespace optimcore::detail::cuda {

/// The blocks' scratch.
struct OnChipScratch {
  std::uint32_t* counters;  ///< How many chunks are deferred, then a signal for each entry. Zeroed.
  std::uint32_t* deferred;  ///< Room for every chunk.

  std::int64_t capacity;  ///< The elements of the largest tensor that may wait on chip.
};

/// Of the current device. It is zero where tiles would leave too few blocks running, as on sm_75.
template <class Rule>
std::int64_t on_chip_capacity();

template <int N>
constexpr bool fits_on_chip(const TensorEntry<N>& entry, std::int64_t capacity) {
  return entry.count <= capacity && entry.dtype[kWeight] != DType::float64;
}

/// Takes the first pass and computes the ratio of every entry, and finishes those that fit.
template <class Rule>
void step_on_chip(const TrustStep<Rule>& step, const OnChipScratch& scratch, void* stream);

}  // namespace optimcore::detail::cuda
