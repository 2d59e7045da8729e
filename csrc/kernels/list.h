// Every kernel and decision. A backend's file defines the macro for its kind and expands the list.
#pragma once

#include "kernels/norms.h"
#include "kernels/step.h"
#include "rules/list.h"

#define OPTIMCORE_MAP_RULE(Rule) OPTIMCORE_MAP(Apply<Rule>)
#define OPTIMCORE_ALL_MAPS OPTIMCORE_RULES(OPTIMCORE_MAP_RULE)

#define OPTIMCORE_ALL_REDUCTIONS \
  OPTIMCORE_REDUCE(MeasureGrads) \
  OPTIMCORE_REDUCE(Measure<Squares>)

#define OPTIMCORE_DECIDE_RULE(Rule) OPTIMCORE_DECIDE(DecideStep<Rule>)
#define OPTIMCORE_ALL_DECISIONS          \
  OPTIMCORE_RULES(OPTIMCORE_DECIDE_RULE) \
  OPTIMCORE_DECIDE(ReportNorm)
