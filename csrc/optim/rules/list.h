// Every rule, and its kind of stages. The build compiles rules/<its name in lower case>.h once for
// each backend, and the C++ classes and the schemas are generated from this list. A rule with
// stages of its own has a folder for those instead, which also defines its schema.
#pragma once

#include "optim/schema.h"

#define OPTIMCORE_RULES(X)         \
  X(Adafactor, OWN_STAGES)         \
  X(Adagrad, ELEMENTWISE)          \
  X(Adam, ELEMENTWISE)             \
  X(AdamW, ELEMENTWISE)            \
  X(AdamWScheduleFree, OWN_STAGES) \
  X(AdEMAMix, ELEMENTWISE)         \
  X(LAMB, TRUST_RATIO)             \
  X(LARS, TRUST_RATIO)             \
  X(Lion, ELEMENTWISE)             \
  X(Muon, OWN_STAGES)              \
  X(NAdam, ELEMENTWISE)            \
  X(Prodigy, OWN_STAGES)           \
  X(RAdam, ELEMENTWISE)            \
  X(RMSprop, ELEMENTWISE)          \
  X(SGD, ELEMENTWISE)              \
  X(TransformersAdafactor, OWN_STAGES)

namespace optimcore::detail {

#define OPTIMCORE_DECLARE_SCHEMA(Rule, kind) const Schema& schema_of(const Rule##Options&);
OPTIMCORE_RULES(OPTIMCORE_DECLARE_SCHEMA)
#undef OPTIMCORE_DECLARE_SCHEMA

/// This spelling has no public options, and so is not in the list.
const Schema& optax_adafactor_schema();

}  // namespace optimcore::detail
