#include "cuda/drivers.h"
#include "cuda/launch.cuh"
#include "cuda/reduce.cuh"
#include "kernels/list.h"

namespace optimcore::detail::cuda {

template <class K>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    reduce_chunks(const K kernel, const Pass<K::kOperands> pass, const Sums sums) {
  reduce_chunk(kernel, pass, sums, item_of(pass, blockIdx.x), blockIdx.x);
}

template <class K>
void reduce(const K& kernel, const Pass<K::kOperands>& pass, const Sums& sums, void* stream) {
  launch(reduce_chunks<K>, {pass.chunk_count, stream}, kernel, pass, sums);
}

#define OPTIMCORE_REDUCE(K) \
  template void reduce(const K&, const Pass<K::kOperands>&, const Sums&, void*);
OPTIMCORE_ALL_REDUCTIONS

}  // namespace optimcore::detail::cuda
