// Every kernel and decision. A backend's file defines the macro for its kind and expands the list.
// The steps are expanded once for each OPTIMCORE_POLICY, in files that compile side by side.
#pragma once

#include "grad/batch_kernels.h"
#include "grad/clip_kernels.h"
#include "grad/norm_kernels.h"
#include "optim/rules/list.h"
#include "optim/step_kernels.h"
#include "optim/trust_kernels.h"

// clang-format off
#define OPTIMCORE_APPLY(Rule) OPTIMCORE_MAP(Apply<Rule, OPTIMCORE_POLICY>)
#define OPTIMCORE_FINISH(Rule) OPTIMCORE_MAP(Finish<Rule, OPTIMCORE_POLICY>)
#define OPTIMCORE_ADVANCE(Rule) OPTIMCORE_REDUCE(Advance<Rule, OPTIMCORE_POLICY>)
#define OPTIMCORE_ALL_STEPS                    \
  OPTIMCORE_ELEMENTWISE_RULES(OPTIMCORE_APPLY) \
  OPTIMCORE_TRUST_RULES(OPTIMCORE_FINISH)      \
  OPTIMCORE_TRUST_RULES(OPTIMCORE_ADVANCE)

#define OPTIMCORE_ALL_MAPS                     \
  OPTIMCORE_MAP(Clamp)                         \
  OPTIMCORE_MAP(Scale)                         \
  OPTIMCORE_MAP(ScaleUnits)                    \
  OPTIMCORE_MAP(SpreadUnits)                   \
  OPTIMCORE_MAP(Accumulate)

#define OPTIMCORE_ALL_REDUCTIONS           \
  OPTIMCORE_REDUCE(MeasureGrads)           \
  OPTIMCORE_REDUCE(Measure<SumSquares>)       \
  OPTIMCORE_REDUCE(Measure<SumAbs>)    \
  OPTIMCORE_REDUCE(Measure<MaxAbs>)          \
  OPTIMCORE_REDUCE(MeasurePowers)

#define OPTIMCORE_ALL_UNIT_REDUCTIONS     \
  OPTIMCORE_REDUCE_UNITS(UnitNorms)       \
  OPTIMCORE_REDUCE_UNITS(AdaptiveFactors) \
  OPTIMCORE_REDUCE_UNITS(SumExamples)

#define OPTIMCORE_DECIDE_STEP(Rule) OPTIMCORE_DECIDE(DecideStep<Rule>)
#define OPTIMCORE_SETTLE(Rule) OPTIMCORE_DECIDE(TrustRatio<Rule>)
#define OPTIMCORE_ALL_DECISIONS           \
  OPTIMCORE_RULES(OPTIMCORE_DECIDE_STEP)  \
  OPTIMCORE_TRUST_RULES(OPTIMCORE_SETTLE) \
  OPTIMCORE_DECIDE(ReportNorm<Sum>)       \
  OPTIMCORE_DECIDE(ReportNorm<MaxAbs>)      \
  OPTIMCORE_DECIDE(ReportEachNorm)        \
  OPTIMCORE_DECIDE(BlockFactors)          \
  OPTIMCORE_DECIDE(ExampleFactors)        \
  OPTIMCORE_DECIDE(CountClipped)
// clang-format on
