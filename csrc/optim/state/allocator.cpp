#include "optim/state/allocator.h"

#include <utility>

#include "core/backend.h"
#include "core/layout.h"
#include "core/pinned.h"
#include "optimcore/batches.h"

namespace optimcore::detail {

/// A GPU's cache line, and two of a CPU's.
constexpr std::size_t kSlotAlignment = 128;

void check_weights(Checker& check, std::span<const Tensor> weights, std::size_t first) {
  if (first + weights.size() == 0) check.fail({"params"}, "must hold at least one array");
  AliasCheck aliasing(check, weights.size());
  for (std::size_t i = 0; i < weights.size(); ++i) {
    check.floating({"params", first + i}, weights[i]);
    aliasing.write({"params", first + i}, weights[i]);
  }
  aliasing.check_disjoint();
}

bool OwnedState::has_same_state(StateDeclaration now, const StateDeclaration& had,
                                std::size_t g) const {
  const TracedRule* traced = std::exchange(now.traced, had.traced);
  if (traced == had.traced) return now == had;
  for (const auto& param : params_) {
    if (param.group == g && traced->used_slots(param.rank) != had.traced->used_slots(param.rank))
      return false;
  }
  return now == had;
}

void OwnedState::check_suffices(const Checker& check, std::size_t g,
                                const Hyperparameters& now) const {
  const Hyperparameters& made = options_.at(g);
  const StateDeclaration had = made.declaration();
  for (const Field& field : made.schema().fields) {
    if (field.type == Field::Type::number || field.type == Field::Type::optional_number) continue;
    Hyperparameters changed = made;
    changed.copy_field(field, now);
    if (!has_same_state(changed.declaration(), had, g))
      check.fail({field.name}, "cannot change: it needs other state");
  }
  const StateDeclaration needs = now.declaration();
  const char* missing = needs.has_average && !had.has_average ? "ema" : nullptr;
  for (std::size_t k = 0; k < needs.moments.size(); ++k) {
    if (needs.moments[k].is_used() && !had.moments[k].is_used()) missing = needs.moments[k].name;
  }
  for (std::size_t k = 0; k < needs.statistics.size(); ++k) {
    const SlotSpec& spec = needs.statistics[k];
    if (spec.is_used() && !had.statistics[k].is_used()) missing = spec.name;
  }
  if (missing == nullptr) return;
  check.fail({"that value"}, std::string("needs the state '") + missing +
                                 "', which was not created: make a new optimizer");
}

std::size_t OwnedState::room(const StateSlot& slot) const {
  if (slot.role == Role::average && averages_ == Averages::apart) return 0;
  return round_up(bytes_of(slot.layout), kSlotAlignment);
}

OwnedState::Addition OwnedState::prepare(Checker& check, std::span<const Tensor> weights,
                                         std::vector<Hyperparameters> groups,
                                         std::span<const std::size_t> membership) {
  Addition added{std::move(groups), {membership.begin(), membership.end()}, {}, {}, {}, 0, {}};
  for (std::size_t g = 0; g < added.groups.size(); ++g) {
    added.groups[g].check_agreement(check, options_.size() + g,
                                    options_.empty() ? added.groups[0] : options_[0]);
  }
  for (std::size_t i = 0; i < weights.size(); ++i) {
    const Hyperparameters& group = added.groups.at(membership[i] - options_.size());
    group.check_shape(check, params_.size() + i, weights[i].shape);
    group.check_dtype(check, params_.size() + i, weights[i].dtype);
    added.dtypes.push_back(weights[i].dtype);
    added.ranks.push_back(weights[i].shape.size());
    added.slots.push_back(cache_.slots(*cache_.declaration(group.for_shape(weights[i].shape)),
                                       cache_.layout(weights[i])));
  }
  for (const Hyperparameters& group : added.groups) {
    if (!group.schema().has_group_state) continue;
    added.slots.push_back(
        std::make_shared<const Slots>(group_slots_for(group.declaration(), check.device())));
  }
  std::size_t on_host = 0;
  added.bytes = 2 * kSlotAlignment;  // For aligning the start, and for the step count.
  for (const auto& own : added.slots) {
    for (const StateSlot& slot : *own) (slot.is_offloaded ? on_host : added.bytes) += room(slot);
  }
  if (on_host > 0) added.pinned.memory = allocate_pinned(on_host, check.device());
  added.pinned.tensor =
      view(added.pinned.memory.get(), DType::int8, {static_cast<std::int64_t>(on_host)});
  return added;
}

void OwnedState::extend(const Addition& added, const Tensor& block) {
  char* next = static_cast<char*>(block.data);
  next += -reinterpret_cast<std::uintptr_t>(next) % kSlotAlignment;
  if (params_.empty()) step_count_ = view(next, DType::int64, {}, block.device);
  std::array places = {next + kSlotAlignment, static_cast<char*>(added.pinned.tensor.data)};
  // In the order in which a step checks them, which keeps its aliasing check cheap.
  for (std::size_t i = 0; i < added.slots.size(); ++i) {
    if (i < added.dtypes.size()) {
      params_.push_back(
          {added.slots[i], places, added.membership[i], added.dtypes[i], added.ranks[i]});
    } else {
      groups_.push_back({added.slots[i], places});
    }
    for (const StateSlot& slot : *added.slots[i]) places[slot.is_offloaded] += room(slot);
  }
  options_.insert(options_.end(), added.groups.begin(), added.groups.end());
  blocks_.insert(blocks_.end(), {block, added.pinned.tensor});
  pinned_memory_.push_back(added.pinned.memory);
}

void OwnedState::check_weight(const Checker& check, std::size_t position,
                              const Tensor& weight) const {
  const Name name{"params", position};
  if (weight.device != device()) {
    check.fail(
        name, "must be on " + to_text(device()) + " with its state, got " + to_text(weight.device));
  }
  if (const DType made = dtype_of(position); weight.dtype != made)
    check.fail<TypeError>(name,
                          "must still be " + to_text(made) + ", got " + to_text(weight.dtype));
}

void OwnedState::bind(Engine& engine, std::size_t position) const {
  ParameterRecord& record = engine.record(position);
  const Slots& own = slots(position);
  // An option that is switched off leaves a slot out for a while.
  for (std::size_t j = 0, k = 0; j < own.size() && k < record.state.size(); ++j) {
    if (std::string_view(own[j].spec.name) != (*record.slots)[k].spec.name) continue;
    if (own[j].role != Role::average) engine.bind(record.state[k], tensor(position, j));
    ++k;
  }
}

void OwnedState::bind_group(Engine& engine, std::size_t g) const {
  for (std::size_t k = 0; CachedTensor& cached : engine.group_state(g))
    engine.bind(cached, tensor(params_.size() + g, k++));
}

Tensor OwnedState::tensor(std::size_t position, std::size_t k) const {
  const Slots& own = slots(position);
  Tensor tensor = own.at(k).layout;
  char* data = placed(position).data[own[k].is_offloaded];
  for (std::size_t j = 0; j < k; ++j)
    data += own[j].is_offloaded == own[k].is_offloaded ? room(own[j]) : 0;
  if (room(own[k]) > 0) tensor.data = data;
  return tensor;
}

void start_state(std::span<const Tensor> blocks, std::span<const Tensor> weights,
                 std::span<const Tensor> averages, const Context& context) {
  const Backend backend(blocks[0].device, context);
  for (const Tensor& block : blocks) {
    if (block.size() > 0) backend.fill_zero(block.data, bytes_of(block));
  }
  std::vector<Tensor> in_reach(averages.begin(), averages.end());
  for (Tensor& average : in_reach) {
    average.device = backend.device();
    backend.fill_zero(average.data, bytes_of(average));
  }
  if (!averages.empty()) accumulate_grads(weights, in_reach, 1, context);
}

}  // namespace optimcore::detail
