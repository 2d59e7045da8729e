#include <algorithm>

#include "cuda/accumulator.cuh"
#include "cuda/drivers.h"
#include "cuda/launch.cuh"
#include "kernels/list.h"

namespace optimcore::detail::cuda {

// Every block combines all totals for itself, in the same order, so none waits for another.
template <class D>
__global__ void decide_items(const D decision, const double* totals, std::uint32_t item_count) {
  const double total = totals != nullptr ? fold<typename D::Reducer>(totals, item_count)[0] : 0;
  const std::uint32_t thread = blockIdx.x * kThreads + threadIdx.x;
  for (std::uint32_t item = thread; item < item_count; item += gridDim.x * kThreads) {
    decision(total, item);
  }
  // The last thread is the likeliest to have had no item.
  if (thread == gridDim.x * kThreads - 1) decision.report(total);
}

template <class D>
void decide(const D& decision, const double* totals, std::uint32_t item_count, void* stream) {
  constexpr unsigned kMostBlocks = 64;
  const unsigned blocks = std::min(item_count / kThreads + 1, kMostBlocks);
  launch(decide_items<D>, {blocks, stream}, decision, totals, item_count);
}

#define OPTIMCORE_DECIDE(D) template void decide(const D&, const double*, std::uint32_t, void*);
OPTIMCORE_ALL_DECISIONS

}  // namespace optimcore::detail::cuda
