#include "optim/engine.h"

#include "core/pinned.h"
#include "grad/norm_kernels.h"
#include "optim/stages.h"
#include "optim/state/validation.h"

namespace optimcore::detail {

Engine::Engine() : tracker_(std::make_unique<NormTracker>()) {}
Engine::~Engine() = default;

void Engine::begin() {
  // Tensors whose shapes keep changing would otherwise grow the cache for ever.
  if (cache_.size() > 1024 + 16 * records_.size()) {
    records_.clear();
    group_state_.clear();
    cache_ = {};
    stale_ = true;
  }
  groups_.clear();
  declarations_.clear();
  labels_.clear();
  selected_.clear();
  squares_.reset();
  traced_ = {};
}

GroupHandle Engine::add_group(const Hyperparameters& group, std::size_t label, StateFormat format) {
  declarations_.push_back(cache_.declaration(group, format));
  labels_.push_back(label);
  groups_.push_back(group);
  const auto handle = static_cast<GroupHandle>(groups_.size() - 1);
  if (group.schema().fallback != nullptr) add_group(group.fallback(), label, format);
  return handle;
}

std::span<CachedTensor> Engine::group_state(std::size_t group) {
  if (group >= group_state_.size()) group_state_.resize(group + 1);
  group_state_[group].resize(declarations_[group]->state.group_statistics.size());
  return group_state_[group];
}

void Engine::move_gradient(CachedTensor& cached, void* data) {
  if (data == cached.data) return;
  // Its alignment decides which kernel it takes.
  const auto difference =
      reinterpret_cast<std::uintptr_t>(data) - reinterpret_cast<std::uintptr_t>(cached.data);
  stale_ = stale_ || data == nullptr || difference % 16 != 0;
  gradients_moved_ = true;
  cached.data = data;
}

void Engine::set_placement(ParameterRecord& param, std::optional<Placement> placement) {
  param.placement_ = placement ? std::make_unique<Placement>(std::move(*placement)) : nullptr;
  stale_ = true;
}

void Engine::choose_slots(Checker& check, std::size_t position, std::uint32_t group) {
  ParameterRecord& param = records_[position];
  check.floating({"params", position}, param.weight.view());
  param.slots = cache_.slots(*declarations_[group], param.weight.layout).get();
  param.state.assign(param.slots->size(), {});
  param.declaration_ = declarations_[group];
  param.slots_layout_ = param.weight.layout;
  stale_ = true;
}

void Engine::step(Checker& check, const StepOptions& options, const Context& context,
                  const Task& task) {
  if (!reuse_plan(check, options)) make_plan(check, options, task);
  StepInputs inputs{check,        groups_,           checked_clip(check, options),
                    options.seed, group_statistics_, traced_,
                    *tracker_};
  if (traced_.max_grad_norm) inputs.clip.max_norm = *traced_.max_grad_norm;
  // The communicator may still change this value, so kernels read it where it is.
  if (task.communicator != nullptr && options.skip_if && options.skip_if->device == check.device())
    inputs.clip.skip_if = *options.skip_if;
  for (std::size_t g = 0; g < groups_.size(); ++g) {
    groups_[g].validate(check, labels_[g]);
    groups_[g].check_agreement(check, labels_[g], groups_[0]);
  }
  const bool measures =
      !options.grad_norm && (options.max_grad_norm || options.skip_nonfinite || options.norm_out);

  const bool tracks = task.norms != nullptr;
  double* given = nullptr;
  if (squares_ && (measures || tracks)) {
    check.like({"squares"}, *squares_, {std::ssize(selected_)}, DType::float64);
    given = static_cast<double*>(squares_->data);
  }
  const bool has_estimates = given != nullptr && task.is_early;
  if (has_estimates && measures) inputs.clip.own_squares = given;

  Executor executor(check.device(), context, task.communicator);
  Pass<kPair> measure{};
  Sums squares{.per_chunk = nullptr, .per_entry = given, .arrivals = nullptr};
  if ((measures && given == nullptr) || (tracks && (given == nullptr || has_estimates)))
    executor.plan_reduce<Measure<SumSquares>>(measure, squares, gradients_);
  tracker_->begin(tracks);
  for (const RuleStages& rule : rules_) {
    rule.stages->plan(executor, inputs);
    inputs.clip.results = {};  // Every rule comes to the same decision, and the first reports it.
  }
  if (tracks) {
    list_tracked_weights();
    tracker_->plan(executor, *task.norms, inputs.clip.grad_scale);
  }
  executor.commit();

  executor.communicator().begin();
  executor.reduce_locally(Measure<SumSquares>{}, measure, squares);
  if (tracks) tracker_->keep_gradients(executor, squares.per_entry);
  if (measures && !has_estimates && !selected_.empty())
    executor.communicator().all_reduce({squares.per_entry, selected_.size()}, Scope::model);
  const double* totals = has_estimates ? given : squares.per_entry;
  for (const RuleStages& rule : rules_)
    rule.stages->run(executor, measures ? totals : nullptr, task);
  if (tracks) tracker_->report(executor);
}

void Engine::list_tracked_weights() {
  if (tracker_->has_weights()) return;
  for (const auto [position, group] : selected_) {
    const auto weight =
        group != kIdle ? std::optional(records_[position].weight.view()) : std::nullopt;
    tracker_->add_weight(position, weight ? &*weight : nullptr);
  }
}

bool Engine::reuse_plan(Checker& check, const StepOptions& options) {
  const auto first = std::ranges::find_if(selected_, [](Selected s) { return s.group != kIdle; });
  // Pinned memory may have been freed, and its address used again for memory that is not.
  if (stale_ || offloads_ || first == selected_.end() || selected_ != planned_) return false;
  if (group_statistics_.size() != groups_.size() * declarations_[0]->state.group_statistics.size())
    return false;
  check.floating({"params", first->position}, records_[first->position].weight.view());
  if (gradients_moved_ && !follow_gradients()) return false;

  // The results are somewhere else each time.
  AliasCheck results(check, 3);
  add_results(check, results, options);
  results.check_disjoint();
  return std::ranges::none_of(results.targets(), [&](Interval result) {
    return written_memory_.touches(result) ||
           std::ranges::any_of(gradient_memory_, [&](Interval g) { return g.touches(result); });
  });
}

/// False if a gradient has moved to a place that needs a closer look.
bool Engine::follow_gradients() {
  for (std::size_t i = 0; i < selected_.size(); ++i) {
    if (selected_[i].group == kIdle) continue;
    const CachedTensor& grad = records_[selected_[i].position].grad;
    char*& listed = gradients_.entries[i].data[0];
    if (grad.data == listed) continue;
    listed = static_cast<char*>(grad.data);
    gradient_memory_[i] = interval_of(*grad.layout, grad.data);
    if (written_memory_.touches(gradient_memory_[i])) return false;
    for (const RuleStages& rule : rules_) rule.stages->move_gradient(i, grad.data);
  }
  gradients_moved_ = false;
  return true;
}

void Engine::choose_stages() {
  std::vector<const Schema*> used;
  for (const auto [position, group] : selected_) {
    if (group != kIdle && std::ranges::count(used, &groups_[group].schema()) == 0)
      used.push_back(&groups_[group].schema());
  }
  if (used.empty() && !groups_.empty())
    used.push_back(&groups_[0].schema());  // It reports the step.
  std::erase_if(rules_,
                [&](const auto& rule) { return std::ranges::count(used, rule.schema) == 0; });
  for (const Schema* schema : used) {
    if (std::ranges::find(rules_, schema, &RuleStages::schema) == rules_.end())
      rules_.push_back({schema, schema->make_stages()});
  }
  for (const RuleStages& rule : rules_) rule.stages->clear(selected_.size());
}

void Engine::check_group_state(Checker& check, AliasCheck& aliasing) {
  for (std::size_t g = 0; g < groups_.size(); ++g) {
    const std::vector<SlotSpec>& specs = declarations_[g]->state.group_statistics;
    for (std::size_t k = 0; k < specs.size(); ++k) {
      const Name name{"groups", g, specs[k].name};
      group_statistics_.push_back(checked_group_scalar(check, aliasing, name, group_state(g)[k]));
    }
  }
}

void Engine::make_plan(Checker& check, const StepOptions& options, const Task& task) {
  stale_ = true;
  offloads_ = false;
  tracker_->forget_weights();
  choose_stages();
  gradients_.clear(selected_.size());
  gradient_memory_.assign(selected_.size(), {});
  AliasCheck aliasing(check, 4 * selected_.size() + 3);
  // The weights come first, so that the state, which is usually in address order, stays in a run.
  for (const auto [position, group] : selected_) {
    if (group != kIdle) check_weight_and_gradient(check, aliasing, position, records_[position]);
  }

  std::vector<Tensor> state;
  for (std::size_t i = 0; i < selected_.size(); ++i) {
    const auto [position, group] = selected_[i];
    if (group == kIdle) {
      gradients_.add_empty();
      for (const RuleStages& rule : rules_) rule.stages->add_idle();
      continue;
    }
    const ParameterRecord& param = records_[position];
    const Tensor weight = param.weight.view();
    const Tensor grad = param.grad.view();
    const auto update = param.update.layout ? std::optional(param.update.view()) : std::nullopt;
    groups_[group].check_dtype(check, position, weight.dtype);
    check_state(check, aliasing, position, param, param.placement_.get(), state);
    const bool offloads = declarations_[group]->state.offloads && weight.device.is_cuda();
    offloads_ = offloads_ || offloads;
    gradient_memory_[i] = interval_of(grad);
    gradients_.add({&grad}, AxisOrder(weight));
    for (const RuleStages& rule : rules_) {
      if (rule.schema != &groups_[group].schema()) {
        rule.stages->add_idle();
        continue;
      }
      // The norm reads a gradient as the rule does, which fixes the order of its sum.
      gradients_.entries.back().dense = rule.stages->add(
          {check, position, group, weight, grad, update ? &*update : nullptr, *param.slots, state,
           param.placement_.get(), declarations_[group]->state, offloads && is_pinned(grad)});
    }
  }
  group_statistics_.clear();
  if (!task.mode) check_group_state(check, aliasing);
  written_memory_ = IntervalSet(aliasing.targets());
  add_results(check, aliasing, options);
  aliasing.check_disjoint();
  planned_ = selected_;
  stale_ = gradients_moved_ = false;
  ++plans_;
}

StepStatistics Engine::statistics() const {
  StepStatistics statistics{plans_};
  for (const RuleStages& rule : rules_) rule.stages->count_kernels(statistics);
  return statistics;
}

}  // namespace optimcore::detail
