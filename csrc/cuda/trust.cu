#include <algorithm>
#include <map>

#include "cuda/launch.cuh"
#include "cuda/reduce.cuh"
#include "cuda/trust.h"
#include "kernels/list.h"

namespace optimcore::detail::cuda {
namespace {

constexpr std::size_t kTileBytes = kTile * sizeof(float);
constexpr std::uint32_t kSettled = 1;
constexpr std::uint32_t kAbandoned = 2;

/// Whether the ratio came in time. Once one block has given up, the item's others do not wait.
OPTIMCORE_KERNEL bool await_ratio(std::uint32_t* signal) {
  const long long deadline = clock64() + kPatience;
  for (;;) {
    const std::uint32_t seen = *static_cast<volatile std::uint32_t*>(signal);
    if ((seen & kSettled) != 0) {
      __threadfence();
      return true;
    }
    if (seen == kAbandoned || clock64() > deadline) {
      atomicOr(signal, kAbandoned);
      return false;
    }
    __nanosleep(100);
  }
}

template <class Rule>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    advance_and_finish(const TrustStep<Rule> step, const Rendezvous rendezvous) {
  extern __shared__ float4 shared[];
  const std::uint32_t item = item_of(step.pass, blockIdx.x);
  if (step.advance.idle(item)) return;
  const bool fits = fits_on_chip(step.pass.items[item], rendezvous.capacity);
  float* tile = reinterpret_cast<float*>(shared);
  const bool last = reduce_chunk(step.advance, step.pass, step.sums, item, blockIdx.x, tile);

  bool ready = false;
  if (threadIdx.x == 0 && last) {
    step.settle(0, item);
    __threadfence();
    atomicOr(rendezvous.counters + 1 + item, kSettled);
    ready = true;
  } else if (threadIdx.x == 0 && fits) {
    ready = await_ratio(rendezvous.counters + 1 + item);
    if (!ready) rendezvous.deferred[atomicAdd(rendezvous.counters, 1)] = blockIdx.x;
  }
  if (!fits || __syncthreads_or(ready) == 0) return;
  const Finish<Rule, Plain, true> finish{{{}, step.finish.orders}, step.finish.ratios};
  sweep(finish, step.pass, chunk_in(step.pass, item, blockIdx.x), tile);
}

template <class Rule>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    finish_deferred(const TrustStep<Rule> step, const Rendezvous rendezvous) {
  for (std::uint32_t i = blockIdx.x; i < *rendezvous.counters; i += gridDim.x) {
    const std::uint32_t chunk = rendezvous.deferred[i];
    sweep(step.finish, step.pass, chunk_in(step.pass, item_of(step.pass, chunk), chunk));
  }
}

}  // namespace

template <class Rule>
std::int64_t on_chip_capacity() {
  thread_local std::map<int, std::int64_t> known;
  int device = 0;
  check(cudaGetDevice(&device));
  if (const auto found = known.find(device); found != known.end()) return found->second;
  int processors = 0;
  int blocks = 0;
  const auto kernel = advance_and_finish<Rule>;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kTileBytes));
  check(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device));
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, kThreads, kTileBytes));
  // Some blocks must be free to stream while the others wait.
  return known[device] = std::int64_t{processors * blocks * 7 / 8} * kTile;
}

template <class Rule>
void step_on_chip(const TrustStep<Rule>& step, const Rendezvous& rendezvous, void* stream) {
  const std::uint32_t chunks = step.pass.chunk_count;
  launch(advance_and_finish<Rule>, {chunks, stream, kTileBytes}, step, rendezvous);
  if (chunks == step.pass.item_count || rendezvous.capacity == 0) return;  // Nobody waited.
  const auto blocks =
      static_cast<unsigned>(std::min<std::int64_t>(chunks, rendezvous.capacity / kTile));
  launch(finish_deferred<Rule>, {blocks, stream}, step, rendezvous);
}

#define OPTIMCORE_INSTANTIATE(Rule)               \
  template std::int64_t on_chip_capacity<Rule>(); \
  template void step_on_chip(const TrustStep<Rule>&, const Rendezvous&, void*);
OPTIMCORE_TRUST_RULES(OPTIMCORE_INSTANTIATE)

}  // namespace optimcore::detail::cuda
