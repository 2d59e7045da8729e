// The public classes that own their state.
#include "optimcore/optimizer.h"

#include "core/backend.h"
#include "core/layout.h"
#include "optim/public_state.h"
#include "optim/rules/list.h"
#include "optim/state/allocator.h"

namespace optimcore {

template <class Options>
Optimizer<Options>::Optimizer(std::span<const Tensor> weights, const Options& options,
                              Context context)
    : Optimizer(weights, {options}, std::vector<std::size_t>(weights.size()), std::move(context)) {}

template <class Options>
Optimizer<Options>::Optimizer(std::span<const Tensor> weights, std::vector<Options> groups,
                              std::span<const std::size_t> membership, Context context)
    : groups_(std::move(groups)), params_(weights.size()), context_(std::move(context)) {
  const detail::Schema& schema = detail::schema_of(Options{});
  detail::Checker check(schema.name, context_);
  check.length("membership", membership.size(), weights.size());
  for (std::size_t i = 0; i < weights.size(); ++i) {
    if (membership[i] >= groups_.size())
      check.fail({"membership", i}, "must be below " + std::to_string(groups_.size()));
    params_[i] = {.value = weights[i], .group = membership[i]};
  }
  detail::check_weights(check, weights);
  std::vector<detail::Hyperparameters> checked;
  for (std::size_t g = 0; g < groups_.size(); ++g)
    checked.emplace_back(schema, groups_[g]).validate(check, g);

  detail::OwnedState state(detail::OwnedState::Averages::packed);
  const auto added = state.prepare(check, weights, checked, membership);
  // The public `StepOptions` has all groups' scalars in one tensor, which follows the slots.
  const std::int64_t scalars = std::ssize(checked[0].declaration().group_statistics);
  const Tensor shared =
      detail::layout_of(DType::float64, {std::ssize(groups_), scalars}, check.device());
  const std::size_t bytes = added.bytes + detail::bytes_of(shared);
  const detail::Backend backend(check.device(), context_);
  memory_ = context_.allocate ? backend.allocate(bytes) : backend.allocate_lasting(bytes);
  block_ = view(memory_.get(), DType::int8, {static_cast<std::int64_t>(bytes)}, check.device());
  pinned_memory_ = added.pinned.memory;
  pinned_block_ = added.pinned.tensor;
  state.extend(added, block_);
  for (std::size_t i = 0; i < params_.size(); ++i) {
    params_[i].step = static_cast<std::int64_t*>(state.tensor(i, 0).data);
    for (std::size_t k = 1; k < state.slots(i).size(); ++k)
      detail::set_member(params_[i], state.slots(i)[k], state.tensor(i, k));
  }
  step_count_ = static_cast<std::int64_t*>(state.step_count().data);
  if (scalars > 0)
    group_state_.emplace(shared).data = static_cast<char*>(block_.data) + added.bytes;
  reset();
}

template <class Options>
void Optimizer<Options>::step(std::span<const Tensor> grads, StepOptions options) {
  const detail::Checker check(detail::schema_of(Options{}).name, context_);
  check.length("grads", grads.size(), params_.size());
  if (mode_ == Mode::eval) check.fail({"step"}, "is refused after eval(): call train() first");
  for (std::size_t i = 0; i < grads.size(); ++i) {
    const bool absent = grads[i].data == nullptr && grads[i].shape.size() == 0;
    params_[i].grad = absent ? std::nullopt : std::optional(grads[i]);
  }
  options.step_count = step_count_;
  options.group_state = group_state_;
  context_.workspace = workspace_.get();
  optimcore::step(params_, groups_, options, context_);
}

template <class Options>
void Optimizer<Options>::reset() {
  std::vector<Tensor> weights;
  std::vector<Tensor> averages;
  for (const Parameter& param : params_) {
    if (!param.ema) continue;
    weights.push_back(param.value);
    averages.push_back(*param.ema);
  }
  detail::start_state(std::array{block_, pinned_block_}, weights, averages, context_);
  mode_ = Mode::train;
}

template <class Options>
void Optimizer<Options>::train()
  requires kHasModes
{
  if (mode_ != Mode::train) switch_mode(params_, groups_, Mode::train, context_);
  mode_ = Mode::train;
}

template <class Options>
void Optimizer<Options>::eval()
  requires kHasModes
{
  if (mode_ != Mode::eval) switch_mode(params_, groups_, Mode::eval, context_);
  mode_ = Mode::eval;
}

#define OPTIMCORE_INSTANTIATE_OPTIMIZER(Rule, kind) template class Optimizer<Rule##Options>;
OPTIMCORE_RULES(OPTIMCORE_INSTANTIATE_OPTIMIZER)

}  // namespace optimcore
