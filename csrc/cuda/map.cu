#include "cuda/access.cuh"
#include "cuda/drivers.h"
#include "cuda/launch.cuh"
#include "kernels/list.h"

namespace optimcore::detail::cuda {

template <class K>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    map_chunks(const K kernel, const Pass<K::kOperands> pass, bool backwards) {
  const std::uint32_t chunk = backwards ? pass.chunk_count - 1 - blockIdx.x : blockIdx.x;
  const std::uint32_t item = item_of(pass, chunk);
  if (!kernel.idle(item)) sweep(kernel, pass, chunk_in(pass, item, chunk));
}

template <class K>
void map(const K& kernel, const Pass<K::kOperands>& pass, bool backwards, void* stream) {
  launch(map_chunks<K>, {pass.chunk_count, stream}, kernel, pass, backwards);
}

#define OPTIMCORE_MAP(K) template void map(const K&, const Pass<K::kOperands>&, bool, void*);
OPTIMCORE_ALL_MAPS

}  // namespace optimcore::detail::cuda
