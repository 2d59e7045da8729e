// The public `step` and `state_spec`, over the engine.
#include "optimcore/step.h"

#include "core/workspace.h"
#include "optim/engine.h"
#include "optim/public_state.h"
#include "optim/rules/list.h"

namespace optimcore {

using namespace detail;

namespace {

void bind_parameter(Engine& engine, Checker& check, std::size_t i, const Parameter& param) {
  // The engine checks everything else about a view.
  const auto formed = [&](Name name, const Tensor& tensor) -> const Tensor& {
    if (tensor.strides.size() != tensor.shape.size()) check.valid(name, tensor);
    return tensor;  // NOLINT(bugprone-return-const-ref-from-parameter): never a temporary.
  };
  ParameterRecord& record = engine.record(i);
  engine.bind(record.weight, formed({"params", i}, param.value));
  engine.bind_gradient(record.grad, formed({"grads", i}, *param.grad));
  engine.select(check, i, static_cast<std::uint32_t>(param.group));
  for (std::size_t k = 0; k < record.state.size(); ++k) {
    const StateSlot& slot = (*record.slots)[k];
    const std::optional<Tensor>* given = member_for(param, slot);
    if (slot.role == Role::count && param.step != nullptr) {
      engine.bind(record.state[k], view(param.step, DType::int64, {}, param.value.device));
    } else if (given != nullptr && given->has_value()) {
      engine.bind(record.state[k], formed({"params", i, slot.spec.name}, **given));
    } else {
      engine.unbind(record.state[k]);
    }
  }
}

void step_any(const Schema& schema, std::span<const Parameter> params,
              std::span<const Hyperparameters> groups, const StepOptions& options,
              const Context& context) {
  Checker check(schema.name, context);
  if (params.empty()) check.fail({"params"}, "must hold at least one tensor");
  std::shared_ptr<Engine> temporary;
  auto& engine = context.workspace != nullptr ? context.workspace->contents().engine : temporary;
  if (!engine) engine = std::make_shared<Engine>();

  engine->begin();
  for (std::size_t g = 0; g < groups.size(); ++g)
    engine->add_group(groups[g], group_label(g, groups.size()));
  if (groups.empty()) engine->add_group(schema.defaults());  // Some rule must report the step.
  for (std::size_t i = 0; i < params.size(); ++i) {
    if (!params[i].grad) {
      check.floating({"params", i}, params[i].value);
      engine->select_idle(i);
    } else if (params[i].group < groups.size()) {
      bind_parameter(*engine, check, i, params[i]);
    } else {
      check.fail({"params", i, "group"}, "must be below " + std::to_string(groups.size()) +
                                             ", got " + std::to_string(params[i].group));
    }
  }
  engine->step(check, options, context);
}

StateSpec state_spec_any(const Hyperparameters& group, DType weight, const Dims& shape) {
  StateSpec spec;
  for (const StateSlot& slot : slots_for(group.declaration(), layout_of(weight, shape)))
    set_member(spec, slot, Slot{slot.spec.name, slot.layout.dtype});
  return spec;
}

}  // namespace

template <class Options>
StateSpec state_spec(const Options& options, DType weight) {
  return state_spec_any({schema_of(options), options}, weight, {});
}

template <class Options>
StateSpec state_spec(const Options& options, DType weight, const Dims& shape) {
  const Hyperparameters group(schema_of(options), options);
  return state_spec_any(group.for_shape(shape), weight, shape);
}

template <class Options>
void step(std::span<const Parameter> params, const std::vector<Options>& groups,
          const StepOptions& options, const Context& context) {
  const Schema& schema = schema_of(Options{});
  std::vector<Hyperparameters> any_groups;
  any_groups.reserve(groups.size());
  for (const Options& group : groups) any_groups.emplace_back(schema, group);
  step_any(schema, params, any_groups, options, context);
}

#define OPTIMCORE_INSTANTIATE_STEP(Rule, kind)                                      \
  template StateSpec state_spec(const Rule##Options&, DType);                       \
  template StateSpec state_spec(const Rule##Options&, DType, const Dims&);          \
  template void step(std::span<const Parameter>, const std::vector<Rule##Options>&, \
                     const StepOptions&, const Context&);
OPTIMCORE_RULES(OPTIMCORE_INSTANTIATE_STEP)

}  // namespace optimcore
