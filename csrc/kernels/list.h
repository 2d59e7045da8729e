// Every kernel and decision. A backend's file defines the macro for its kind and expands the list.
// The steps are expanded once for each OPTIMCORE_KEEPING, in files that compile side by side.
#pragma once

#include "kernels/batches.h"
#include "kernels/clipping.h"
#include "kernels/norms.h"
#include "kernels/step.h"
#include "kernels/trust.h"
#include "rules/list.h"

// clang-format off
#define OPTIMCORE_APPLY(Rule) OPTIMCORE_MAP(Apply<Rule, OPTIMCORE_KEEPING>)
#define OPTIMCORE_FINISH(Rule) OPTIMCORE_MAP(Finish<Rule, OPTIMCORE_KEEPING>)
#define OPTIMCORE_ADVANCE(Rule) OPTIMCORE_REDUCE(Advance<Rule, OPTIMCORE_KEEPING>)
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
  OPTIMCORE_REDUCE(Measure<Squares>)       \
  OPTIMCORE_REDUCE(Measure<Magnitudes>)    \
  OPTIMCORE_REDUCE(Measure<Peak>)          \
  OPTIMCORE_REDUCE(MeasurePowers)

#define OPTIMCORE_ALL_UNIT_REDUCTIONS     \
  OPTIMCORE_REDUCE_UNITS(UnitNorms)       \
  OPTIMCORE_REDUCE_UNITS(AdaptiveFactors) \
  OPTIMCORE_REDUCE_UNITS(SumExamples)

#define OPTIMCORE_DECIDE_STEP(Rule) OPTIMCORE_DECIDE(DecideStep<Rule>)
#define OPTIMCORE_SETTLE(Rule) OPTIMCORE_DECIDE(Settle<Rule>)
#define OPTIMCORE_ALL_DECISIONS           \
  OPTIMCORE_RULES(OPTIMCORE_DECIDE_STEP)  \
  OPTIMCORE_TRUST_RULES(OPTIMCORE_SETTLE) \
  OPTIMCORE_DECIDE(ReportNorm<Sum>)       \
  OPTIMCORE_DECIDE(ReportNorm<Peak>)      \
  OPTIMCORE_DECIDE(ReportEachNorm)        \
  OPTIMCORE_DECIDE(BlockFactors)          \
  OPTIMCORE_DECIDE(ExampleFactors)        \
  OPTIMCORE_DECIDE(CountClipped)
// clang-format on
