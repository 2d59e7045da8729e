// Every rule. The backends, the C++ API and the bindings are instantiated from this list.
#pragma once

#include "optim/rules/adagrad.h"
#include "optim/rules/adam.h"
#include "optim/rules/lamb.h"
#include "optim/rules/lars.h"
#include "optim/rules/lion.h"
#include "optim/rules/rmsprop.h"
#include "optim/rules/sgd.h"

#define OPTIMCORE_ELEMENTWISE_RULES(X) \
  X(Adam)                              \
  X(AdamW)                             \
  X(SGD)                               \
  X(Lion)                              \
  X(RMSprop)                           \
  X(Adagrad)

#define OPTIMCORE_TRUST_RULES(X) \
  X(LAMB)                        \
  X(LARS)

#define OPTIMCORE_RULES(X) OPTIMCORE_ELEMENTWISE_RULES(X) OPTIMCORE_TRUST_RULES(X)

namespace optimcore::detail {

template <class Options>
struct RuleFor;

#define OPTIMCORE_DEFINE_RULE_FOR(Rule) \
  template <>                           \
  struct RuleFor<Rule::Options> {       \
    using type = Rule;                  \
  };
OPTIMCORE_RULES(OPTIMCORE_DEFINE_RULE_FOR)
#undef OPTIMCORE_DEFINE_RULE_FOR

}  // namespace optimcore::detail
