// The CPU's kernels for one rule. The build expands one of these for each instruction set.
#pragma once

#include "backend/cpu/multi_tensor_apply.h"
#include "optim/trust_kernels.h"

// clang-format off
#define OPTIMCORE_CPU_ELEMENTWISE(Rule)                \
  namespace cpu {                                      \
  OPTIMCORE_MAP(Apply<Rule, FullPrecision>)            \
  OPTIMCORE_MAP(Apply<Rule, CompressedFor<Rule>>)      \
  }

#define OPTIMCORE_CPU_TRUST_RATIO(Rule)                \
  namespace cpu {                                      \
  OPTIMCORE_REDUCE(Advance<Rule, FullPrecision>)       \
  OPTIMCORE_REDUCE(Advance<Rule, CompressedFor<Rule>>) \
  OPTIMCORE_MAP(Finish<Rule, FullPrecision>)           \
  OPTIMCORE_MAP(Finish<Rule, CompressedFor<Rule>>)     \
  }
// clang-format on
