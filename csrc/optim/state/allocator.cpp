#include "optim/state/allocator.h"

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

void check_state_suffices(const Checker& check, const Hyperparameters& made,
                          const Hyperparameters& now) {
  const StateDeclaration had = made.declaration();
  for (const Field& field : made.schema().fields) {
    if (field.type == Field::Type::number || field.type == Field::Type::optional_number) continue;
    Hyperparameters changed = made;
    changed.copy_field(field, now);
    if (changed.declaration() != had)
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

std::size_t PackedState::room(const StateSlot& slot) const {
  if (slot.role == Role::average && averages_ == Averages::apart) return 0;
  return round_up(bytes_of(slot.layout), kSlotAlignment);
}

std::size_t PackedState::room(SlotLists slots, bool offloaded) const {
  std::size_t bytes = 0;
  for (const auto& own : slots) {
    for (const StateSlot& slot : *own) bytes += slot.is_offloaded == offloaded ? room(slot) : 0;
  }
  return bytes;
}

std::size_t PackedState::bytes_for(SlotLists slots) const {
  return room(slots, false) +
         2 * kSlotAlignment;  // For aligning the start, and for the step count.
}

PinnedBlock PackedState::pinned_block_for(SlotLists slots, Device gpu) const {
  const std::size_t bytes = room(slots, true);
  const std::shared_ptr<void> memory = bytes > 0 ? allocate_pinned(bytes, gpu) : nullptr;
  return {memory, view(memory.get(), DType::int8, {static_cast<std::int64_t>(bytes)})};
}

void PackedState::extend(SlotLists params, const Tensor& block, const Tensor& pinned,
                         SlotLists groups) {
  char* next = static_cast<char*>(block.data);
  next += -reinterpret_cast<std::uintptr_t>(next) % kSlotAlignment;
  if (params_.empty()) step_count_ = view(next, DType::int64, {}, block.device);
  std::array places = {next + kSlotAlignment, static_cast<char*>(pinned.data)};
  // In the order in which a step checks them, which keeps its aliasing check cheap.
  const auto place = [&](SlotLists lists, std::vector<Placed>& owners) {
    for (const auto& own : lists) {
      owners.push_back({own, places});
      for (const StateSlot& slot : *own) places[slot.is_offloaded] += room(slot);
    }
  };
  place(params, params_);
  place(groups, groups_);
}

Tensor PackedState::tensor(std::size_t position, std::size_t k) const {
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
