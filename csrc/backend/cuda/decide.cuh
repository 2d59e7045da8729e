// The body of `decide`, and a macro that instantiates it.
#pragma once

#include <algorithm>

#include "backend/cuda/accumulator.cuh"
#include "backend/cuda/drivers.h"
#include "backend/cuda/launch.cuh"

namespace optimcore::detail::cuda {

// Every block combines all totals for itself, in the same order, so none waits for another.
template <class D>
__global__ void decide_entries(const D decision, const double* totals, std::uint32_t entry_count) {
  std::array<double, D::kSums> total{};
  if (totals != nullptr) total = reduce_array<typename D::Reducer, D::kSums>(totals, entry_count);
  const std::uint32_t thread = blockIdx.x * kThreads + threadIdx.x;
  // The last thread is the likeliest to have no entry.
  const bool reports = thread == gridDim.x * kThreads - 1;
  if constexpr (D::kSums == 1) {
    for (std::uint32_t entry = thread; entry < entry_count; entry += gridDim.x * kThreads)
      decision(total[0], entry);
    if (reports) decision.report(total[0]);
  } else if (reports) {
    decision.report(total);
  }
}

template <class D>
void decide(const D& decision, const double* totals, std::uint32_t entry_count, void* stream) {
  constexpr unsigned kMostBlocks = 64;
  const unsigned blocks = std::min(entry_count / kThreads + 1, kMostBlocks);
  launch(decide_entries<D>, {blocks, stream}, decision, totals, entry_count);
}

#define OPTIMCORE_DECIDE(D) template void decide(const D&, const double*, std::uint32_t, void*);

}  // namespace optimcore::detail::cuda
