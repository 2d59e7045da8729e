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
  void run(Executor& executor, const double* squares, const Task& task) override {
    const PrepareStep<Rule>& step = this->prepare_;
    const std::size_t entries = this->list_.entries.size();
    if (task.mode) {
      const bool to_eval = *task.mode == static_cast<int>(Mode::eval);
      executor.decide(PrepareSwitch{{}, step, to_eval}, nullptr, entries);
    } else {
      this->compute_coefficients(executor, squares);
      if (!task.is_early)
        executor.decide(AdvanceGroups{{}, step.clip, step.groups}, squares, entries);
    }
    this->apply(executor);
  }
};

}  // namespace

OPTIMCORE_DEFINE_SCHEMA(AdamWScheduleFree, ScheduleFreeStages)

}  // namespace optimcore::detail
