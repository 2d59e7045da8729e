#include "optim/step.h"

#include "core/workspace.h"
#include "optim/options.h"
#include "optim/rules/list.h"
#include "optim/stages.h"

namespace optimcore {

using namespace detail;

namespace {

ClipDecision verdict_for(Checker& check, const StepOptions& options) {
  ClipDecision clip{};
  if (options.norm_out) clip.norm_out = check.output({"norm_out"}, *options.norm_out, {});
  clip.grad_scale = check.scalar({"grad_scale"}, options.grad_scale.value_or(1.0), kPositive);
  if (options.grad_norm) {
    // NaN is a norm like any other: it is how a caller reports a bad gradient in some shard.
    const Scalar& norm = *options.grad_norm;
    const bool on_host =
        norm.data == nullptr || (!norm.device.is_cuda() && is_floating(norm.dtype));
    clip.given_norm = on_host && std::isnan(read(norm)) ? Scalar(read(norm))
                                                        : check.scalar({"grad_norm"}, norm, kLimit);
    clip.norm_is_given = true;
  }
  if (options.skip_if) clip.skip_if = check.scalar({"skip_if"}, *options.skip_if, kLimit);
  clip.max_norm = options.max_grad_norm.value_or(kInfinity);
  check.number({"max_grad_norm"}, clip.max_norm, kLimit);
  clip.skip_nonfinite = options.skip_nonfinite;
  clip.skipped_out = options.skipped_out;
  clip.step_count = options.step_count;
  return clip;
}

}  // namespace

template <class Options>
StateSpec state_spec(const Options& options, DType weight) {
  return needs_of<typename RuleFor<Options>::type>(options).for_weight(weight);
}

template <class Options>
void step(std::span<const Parameter> params, const std::vector<Options>& groups,
          const StepOptions& options, const Context& context) {
  step_part(Part::whole, params, groups, options, context);
}

template <class Options>
void detail::step_part(Part part, std::span<const Parameter> params,
                       const std::vector<Options>& groups, const StepOptions& options,
                       const Context& context) {
  using Rule = typename RuleFor<Options>::type;
  Checker check(Rule::name, context);
  std::vector<Needs> needs(groups.size());
  std::ranges::transform(groups, needs.begin(), needs_of<Rule>);
  StepPlan own_plan;
  StepPlan& plan = context.workspace != nullptr ? context.workspace->contents().step : own_plan;
  plan.update(check, params, needs, options);
  DecideStep<Rule> decision{};
  decision.clip = verdict_for(check, options);
  const bool measures =
      !options.grad_norm && (options.max_grad_norm || options.skip_nonfinite || options.norm_out);
  std::vector<Options> hyperparameters(groups.size());
  for (std::size_t g = 0; g < groups.size(); ++g) {
    hyperparameters[g] = checked<Rule>(check, groups[g], groups.size() > 1 ? g : Name::kWhole);
  }

  Executor executor(check.device(), context);
  Pass<kStepOperands> measure{};
  Sums squares{};
  if (measures) executor.plan_reduce<MeasureGrads>(measure, squares, plan.work);
  executor.stage(decision.entries, plan.work.entries);
  executor.stage(decision.members, plan.members);
  executor.stage(decision.groups, hyperparameters);
  executor.reserve(decision.orders, params.size());
  const auto run = [&](auto&& update) {
    executor.commit();
    if (measures) executor.reduce(MeasureGrads{}, measure, squares);
    executor.decide(decision, squares.per_entry, params.size());
    update.run(executor, decision, part);
  };
  if (plan.narrow_members.empty())
    return run(Update<Rule, FullPrecision>(executor, plan, decision));
  decision.seed = options.seed;
  executor.stage(decision.narrow_members, plan.narrow_members);
  executor.stage(decision.stride_table, plan.work.stride_table);
  executor.reserve(decision.narrow, params.size());
  run(Update<Rule, Compressed>(executor, plan, decision));
}

#define OPTIMCORE_INSTANTIATE(Rule)                                                              \
  template void detail::step_part(Part, std::span<const Parameter>,                              \
                                  const std::vector<detail::Rule::Options>&, const StepOptions&, \
                                  const Context&);                                               \
  template StateSpec state_spec(const detail::Rule::Options&, DType);                            \
  template void step(std::span<const Parameter>, const std::vector<detail::Rule::Options>&,      \
                     const StepOptions&, const Context&);
OPTIMCORE_RULES(OPTIMCORE_INSTANTIATE)

}  // namespace optimcore
