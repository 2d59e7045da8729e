#include <algorithm>
#include <map>

#include "cuda/launch.cuh"
#include "cuda/reduce.cuh"
#include "cuda/trust.h"
#include "kernels/list.h"

namespace optimcore::detail::cuda {
namespace {

constexpr std::size_t kTileBytes = kTile * sizeof(float);
// A signal only ever rises. A settled one carries the ratio, which is not negative, as a float.
constexpr std::uint32_t kAbandoned = 1;
constexpr std::uint32_t kSettled = 1U << 31;

/// The signal, unless it is too late. Once one block has given up, the item's others do not wait.
OPTIMCORE_KERNEL std::uint32_t await_ratio(std::uint32_t* signal) {
  const long long deadline = clock64() + kPatience;
  for (;;) {
    const std::uint32_t seen = *static_cast<volatile std::uint32_t*>(signal);
    if (seen != 0) return seen;
    if (clock64() > deadline) return atomicMax(signal, kAbandoned);
    __nanosleep(100);
  }
}

template <class Rule>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    advance_and_finish(const TrustStep<Rule> step, const Rendezvous rendezvous) {
  using Options = typename Rule::Options;
  extern __shared__ float4 shared[];
  __shared__ double ratio, lr;
  __shared__ alignas(Options) char room[sizeof(Options)];
  const std::uint32_t item = item_of(step.pass, blockIdx.x);
  if (step.advance.idle(item)) return;
  // Fetched now, because all the item's blocks will be waiting for the one that needs them.
  Options& options = *reinterpret_cast<Options*>(room);
  if (threadIdx.x == kThreads - 1) {
    options = step.settle.groups[step.settle.members[item].group];
    lr = read(options.lr);
  }
  float* tile = reinterpret_cast<float*>(shared);
  std::array<double, 2> squares;
  const bool last =
      reduce_chunk(step.advance, step.pass, step.sums, item, blockIdx.x, squares, tile);

  const bool fits = fits_on_chip(step.pass.items[item], rendezvous.capacity);
  std::uint32_t signal = 0;
  if (threadIdx.x == 0 && last) {
    step.settle.ratios[item] = ratio = Settle<Rule>::ratio(options, lr, squares.data());
    signal = kSettled | __float_as_uint(static_cast<float>(ratio));
    atomicMax(rendezvous.counters + 1 + item, signal);
  } else if (threadIdx.x == 0 && fits) {
    signal = await_ratio(rendezvous.counters + 1 + item);
    ratio = __uint_as_float(signal & ~kSettled);
    if (signal < kSettled) rendezvous.deferred[atomicAdd(rendezvous.counters, 1)] = blockIdx.x;
  }
  if (!fits || __syncthreads_or(signal >= kSettled) == 0) return;
  const Finish<Rule, Plain, true> finish{{{}, step.finish.orders}, {&ratio, 0}};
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
