// CUDA's kernels for one rule. The build expands one of these.
#pragma once

#include "backend/cuda/decide.cuh"
#include "backend/cuda/multi_tensor_apply.cuh"
#include "optim/cuda/fast_path.h"
#include "optim/cuda/prepare_pieces.h"
#include "optim/cuda/trust.cuh"

// clang-format off
#define OPTIMCORE_FAST_PATH(Rule, mix) OPTIMCORE_MAP(ApplyFast<Rule, mix>)

#define OPTIMCORE_CUDA_ELEMENTWISE(Rule)                                           \
  namespace cuda {                                                                 \
  OPTIMCORE_DECIDE(PrepareStep<Rule>)                                              \
  OPTIMCORE_DECIDE(PreparePieces<Rule>)                                            \
  OPTIMCORE_MAP(Apply<Rule, FullPrecision>)                                        \
  OPTIMCORE_MAP(Apply<Rule, CompressedFor<Rule>>)                                  \
  OPTIMCORE_FAST_MIXES(OPTIMCORE_FAST_PATH, Rule)                                  \
  }

#define OPTIMCORE_CUDA_TRUST_RATIO(Rule)                                           \
  namespace cuda {                                                                 \
  OPTIMCORE_DECIDE(PrepareStep<Rule>)                                              \
  OPTIMCORE_DECIDE(TrustRatio<Rule>)                                               \
  OPTIMCORE_REDUCE(Advance<Rule, FullPrecision>)                                   \
  OPTIMCORE_REDUCE(Advance<Rule, CompressedFor<Rule>>)                             \
  OPTIMCORE_MAP(Finish<Rule, FullPrecision>)                                       \
  OPTIMCORE_MAP(Finish<Rule, CompressedFor<Rule>>)                                 \
  template std::int64_t on_chip_capacity<Rule>();                                  \
  template void step_on_chip(const TrustStep<Rule>&, const OnChipScratch&, void*); \
  }
// clang-format on
