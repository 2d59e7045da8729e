#include "optimcore/step.h"

#include "ops/options.h"
#include "ops/step_plan.h"
#include "ops/update.h"
#include "rules/list.h"

namespace optimcore {

using namespace detail;

template <class Options>
StateSpec state_spec(const Options& options, DType weight) {
  return state_spec_for(RuleFor<Options>::type::moments(options), weight);
}

template <class Options>
void step(std::span<const Parameter> params, const std::vector<Options>& groups,
          const StepOptions& options, const Context& context) {
  using Rule = typename RuleFor<Options>::type;
  Checker check(Rule::name, context);
  std::vector<MomentNames> moments(groups.size());
  std::ranges::transform(groups, moments.begin(), Rule::moments);
  const StepPlan plan = plan_step(check, params, moments, options);
  std::vector<Options> hyperparameters(groups.size());
  for (std::size_t g = 0; g < groups.size(); ++g) {
    hyperparameters[g] = checked<Rule>(check, groups[g], groups.size() > 1 ? g : Name::kWhole);
  }

  Executor executor(check.device(), context);
  Pass<kStepOperands> measure{};
  Sums squares{};
  DecideStep<Rule> decision{};
  if (plan.measures) executor.plan_reduce<MeasureGrads>(measure, squares, plan.work);
  Update<Rule> update(executor, plan.work);
  executor.stage(decision.items, plan.work.items);
  executor.stage(decision.members, plan.members);
  executor.stage(decision.groups, hyperparameters);
  executor.reserve(decision.orders, params.size());
  decision.verdict = plan.verdict;
  executor.commit();

  if (plan.measures) executor.reduce(MeasureGrads{}, measure, squares);
  executor.decide(decision, squares.per_item, params.size());
  update.run(executor, decision);
}

#define OPTIMCORE_INSTANTIATE(Rule)                                                 \
  template StateSpec state_spec(const Rule::Options&, DType);                       \
  template void step(std::span<const Parameter>, const std::vector<Rule::Options>&, \
                     const StepOptions&, const Context&);
OPTIMCORE_RULES(OPTIMCORE_INSTANTIATE)

}  // namespace optimcore
