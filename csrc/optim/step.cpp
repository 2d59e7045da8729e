// The public `step` and `state_spec`, over the engine.
#include "optimcore/step.h"

#include "core/workspace.h"
#include "optim/engine.h"
#include "optim/public_state.h"
#include "optim/rules/list.h"

namespace optimcore {

using namespace detail;

namespace {

void bind_parameter(Engine& engine, Checker& check, std::size_t i, const Parameter& param,
                    const Tensor& grad, GroupHandle group) {
  // The engine checks everything else about a view.
  const auto formed = [&](Name name, const Tensor& tensor) -> const Tensor& {
    if (tensor.strides.size() != tensor.shape.size()) check.valid(name, tensor);
    return tensor;  // NOLINT(bugprone-return-const-ref-from-parameter): never a temporary.
  };
  ParameterRecord& record = engine.record(i);
  engine.bind(record.weight, formed({"params", i}, param.value));
  engine.bind_gradient(record.grad, formed({"grads", i}, grad));
  engine.select(check, i, group);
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

void bind_group_state(Engine& engine, Checker& check, std::size_t groups,
                      const std::optional<Tensor>& given) {
  const auto scalars = static_cast<std::int64_t>(engine.group_state(0).size());
  if (scalars == 0) return;
  if (!given) check.fail({"group_state"}, "is needed by this rule, but is missing");
  check.valid({"group_state"}, *given);
  check.like({"group_state"}, *given, {static_cast<std::int64_t>(groups), scalars}, DType::float64);
  for (std::size_t g = 0; g < groups; ++g) {
    for (std::int64_t k = 0; k < scalars; ++k) {
      Tensor scalar = one_example(one_example(*given));
      scalar.data = static_cast<char*>(given->data) +
                    static_cast<std::int64_t>(g) * given->strides[0] + k * given->strides[1];
      engine.bind(engine.group_state(g)[k], scalar);
    }
  }
}

void step_any(const Schema& schema, std::span<const Parameter> params,
              std::span<const Hyperparameters> groups, const StepOptions& options,
              const Context& context, const Task& task = {}) {
  Checker check(schema.name, context);
  if (params.empty()) check.fail({"params"}, "must hold at least one tensor");
  std::shared_ptr<Engine> temporary;
  auto& engine = context.workspace != nullptr ? context.workspace->contents().engine : temporary;
  if (!engine) engine = std::make_shared<Engine>();

  engine->begin();
  std::vector<GroupHandle> handles(groups.size());
  for (std::size_t g = 0; g < groups.size(); ++g)
    handles[g] = engine->add_group(groups[g], group_label(g, groups.size()));
  if (groups.empty()) engine->add_group(schema.defaults());  // Some rule must report the step.
  for (std::size_t i = 0; i < params.size(); ++i) {
    if (!params[i].grad && !task.mode) {
      check.floating({"params", i}, params[i].value);
      engine->select_idle(i);
    } else if (params[i].group < groups.size()) {
      bind_parameter(*engine, check, i, params[i], task.mode ? params[i].value : *params[i].grad,
                     handles[params[i].group]);
    } else {
      check.fail({"params", i, "group"}, "must be below " + std::to_string(groups.size()) +
                                             ", got " + std::to_string(params[i].group));
    }
  }
  if (!task.mode)
    bind_group_state(*engine, check, std::max<std::size_t>(groups.size(), 1), options.group_state);
  engine->step(check, options, context, task);
}

template <class Options>
std::vector<Hyperparameters> for_any_rule(const std::vector<Options>& groups) {
  std::vector<Hyperparameters> any_groups;
  any_groups.reserve(groups.size());
  for (const Options& group : groups) any_groups.emplace_back(schema_of(group), group);
  return any_groups;
}

StateSpec state_spec_any(const Hyperparameters& group, DType weight, const Dims& shape) {
  StateSpec spec;
  const StateDeclaration declaration = group.declaration();
  for (const StateSlot& slot : slots_for(declaration, layout_of(weight, shape)))
    set_member(spec, slot, Slot{slot.spec.name, slot.layout.dtype});
  for (const SlotSpec& scalar : declaration.group_statistics)
    spec.group_scalars.push_back({scalar.name, DType::float64});
  return spec;
}

}  // namespace

template <class Options>
StateSpec state_spec(const Options& options, DType weight) {
  return state_spec_any({schema_of(options), options}, weight, {1, 1});
}

template <class Options>
StateSpec state_spec(const Options& options, DType weight, const Dims& shape) {
  const Hyperparameters group(schema_of(options), options);
  return state_spec_any(group.for_shape(shape), weight, shape);
}

template <class Options>
void step(std::span<const Parameter> params, const std::vector<Options>& groups,
          const StepOptions& options, const Context& context) {
  step_any(schema_of(Options{}), params, for_any_rule(groups), options, context);
}

void switch_mode(std::span<const Parameter> params,
                 const std::vector<AdamWScheduleFreeOptions>& groups, Mode to,
                 const Context& context) {
  step_any(schema_of(AdamWScheduleFreeOptions{}), params, for_any_rule(groups), {}, context,
           {.mode = static_cast<int>(to)});
}

#define OPTIMCORE_INSTANTIATE_STEP(Rule, kind)                                      \
  template StateSpec state_spec(const Rule##Options&, DType);                       \
  template StateSpec state_spec(const Rule##Options&, DType, const Dims&);          \
  template void step(std::span<const Parameter>, const std::vector<Rule##Options>&, \
                     const StepOptions&, const Context&);
OPTIMCORE_RULES(OPTIMCORE_INSTANTIATE_STEP)

}  // namespace optimcore
