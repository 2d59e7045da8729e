// The body of `index_loop`, and a macro that instantiates it.
#pragma once

#include "backend/cuda/drivers.h"
#include "backend/cuda/launch.cuh"

namespace optimcore::detail::cuda {

template <class Loop>
__global__ void loop_over_indices(const Loop loop, const Pass<kPair> pass) {
  const std::uint32_t entry = entry_of(pass, blockIdx.x);
  loop(entry, std::int64_t{blockIdx.x - pass.first_chunk[entry]} * kLoopChunk + threadIdx.x);
}

template <class Loop>
void index_loop(const Loop& loop, const Pass<kPair>& pass, void* stream) {
  launch(loop_over_indices<Loop>,
         {.blocks = pass.chunk_count, .stream = stream, .threads = kLoopChunk}, loop, pass);
}

#define OPTIMCORE_INDEX_LOOP(Loop) template void index_loop(const Loop&, const Pass<kPair>&, void*);

}  // namespace optimcore::detail::cuda
