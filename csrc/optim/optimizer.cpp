#include "optimcore/optimizer.h"

#include "core/aliasing.h"
#include "core/backend.h"
#include "optim/options.h"
#include "optim/rules/list.h"
#include "optim/state.h"

namespace optimcore {

template <class Options>
Optimizer<Options>::Optimizer(std::span<const Tensor> weights, const Options& options,
                              Context context)
    : Optimizer(weights, {options}, std::vector<std::size_t>(weights.size()), std::move(context)) {}

template <class Options>
Optimizer<Options>::Optimizer(std::span<const Tensor> weights, std::vector<Options> groups,
                              std::span<const std::size_t> membership, Context context)
    : groups_(std::move(groups)), params_(weights.size()), context_(std::move(context)) {
  using Rule = typename detail::RuleFor<Options>::type;
  detail::Checker check(Rule::name, context_);
  check.length("membership", membership.size(), weights.size());
  std::vector<StateSpec> specs;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    if (membership[i] >= groups_.size())
      check.fail({"membership", i}, "must be below " + std::to_string(groups_.size()));
    params_[i] = {.value = weights[i], .group = membership[i]};
    specs.push_back(state_spec(groups_[membership[i]], weights[i].dtype));
  }
  detail::check_weights(check, params_);
  for (std::size_t g = 0; g < groups_.size(); ++g) detail::checked<Rule>(check, groups_[g], g);

  const detail::Backend backend(check.device(), context_);
  const auto entries = detail::place_state(params_, specs, [&](std::size_t bytes) {
    memory_ = context_.allocate ? backend.allocate(bytes) : backend.allocate_lasting(bytes);
    block_ = view(memory_.get(), DType::int8, {static_cast<std::int64_t>(bytes)}, check.device());
    return memory_.get();
  });
  step_count_ = static_cast<std::int64_t*>(entries[0].tensor.data);
  reset();
}

template <class Options>
void Optimizer<Options>::step(std::span<const Tensor> grads, StepOptions options) {
  const detail::Checker check(detail::RuleFor<Options>::type::name, context_);
  check.length("grads", grads.size(), params_.size());
  for (std::size_t i = 0; i < grads.size(); ++i) {
    const bool absent = grads[i].data == nullptr && grads[i].shape.size() == 0;
    params_[i].grad = absent ? std::nullopt : std::optional(grads[i]);
  }
  options.step_count = step_count_;
  context_.workspace = workspace_.get();
  optimcore::step(params_, groups_, options, context_);
}

template <class Options>
void Optimizer<Options>::reset() {
  detail::restart_state({&block_, 1}, params_, context_);
}

#define OPTIMCORE_INSTANTIATE_OWNER(Rule) template class Optimizer<detail::Rule::Options>;
OPTIMCORE_RULES(OPTIMCORE_INSTANTIATE_OWNER)

}  // namespace optimcore
