// Schedule-free AdamW's stages: those of an element-wise rule, in which its groups count the
// step too. The same pass also switches the weights' mode.
#include "optim/rule_schema.h"
#include "optim/rules/list.h"
#include "optim/schedule_free/kernels.h"

namespace optimcore::detail {
namespace {

template <class Rule>
class ScheduleFreeStages final : public ElementwiseStages<Rule> {
 public:
  void run(Executor& executor, const double* squares, Part part) override {
    const PrepareStep<Rule>& step = this->prepare_;
    const std::size_t entries = this->list_.entries.size();
    if (is_switch(part)) {
      executor.decide(PrepareSwitch{{}, step, part == Part::to_eval}, nullptr, entries);
    } else {
      this->compute_coefficients(executor, squares);
      if (part != Part::early)
        executor.decide(AdvanceGroups{{}, step.clip, step.groups}, squares, entries);
    }
    this->apply(executor);
  }
};

}  // namespace

OPTIMCORE_DEFINE_SCHEMA(AdamWScheduleFree, ScheduleFreeStages)

}  // namespace optimcore::detail
