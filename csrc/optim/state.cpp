#include "optim/state.h"

#include <utility>

#include "core/aliasing.h"
#include "core/backend.h"
#include "optimcore/batches.h"

namespace optimcore::detail {

StateSpec Needs::for_weight(DType weight) const {
  constexpr std::array kScaleNames = {"scales0", "scales1", "scales2"};
  const DType moment = weight == DType::float64 || storage.state_dtype == StateDType::float32
                           ? compute_dtype(weight)
                       : storage.state_dtype == StateDType::int8 ? DType::int8
                                                                 : DType::bfloat16;
  StateSpec spec;
  for (int k = 0; k < kMaxMoments; ++k) {
    if (moments[k] == nullptr) continue;
    spec.moments[k] = Slot{moments[k], moment};
    if (moment == DType::int8) spec.scales[k] = Slot{kScaleNames[k], DType::int16};
  }
  if (storage.weight_update == WeightUpdate::master) {
    if (weight == DType::bfloat16) spec.master = Slot{"master_remainder", DType::int16};
    if (weight == DType::float16) spec.master = Slot{"master", DType::float32};
  }
  if (storage.ema_decay) spec.ema = Slot{"ema", compute_dtype(weight)};
  return spec;
}

Tensor slot_layout(const Tensor& weight, Slot slot, SlotKind kind) {
  if (kind != SlotKind::scales) return dense_like(weight, slot.dtype);
  return layout_of(slot.dtype, {ceil_div(weight.size(), kStateBlock)}, weight.device);
}

void check_weights(Checker& check, std::span<const Parameter> params) {
  if (params.empty()) check.fail({"params"}, "must hold at least one array");
  AliasCheck aliasing(check, params.size());
  for (std::size_t i = 0; i < params.size(); ++i) {
    check.floating({"params", i}, params[i].value);
    aliasing.write({"params", i}, params[i].value);
  }
  aliasing.check_disjoint();
}

std::vector<StateEntry> place_state(std::span<Parameter> params, std::span<const StateSpec> specs,
                                    const std::function<void*(std::size_t)>& allocate) {
  constexpr std::size_t kAlignment = 128;  // A GPU's cache line, and two of a CPU's.
  // Entries lie in the order in which a step checks them, which keeps its overlap check cheap.
  const Tensor count =
      layout_of(DType::int64, {}, params.empty() ? Device() : params[0].value.device);
  std::vector<StateEntry> entries = {{Name::kWhole, "step_count", count}};
  std::vector<std::optional<Tensor>*> homes = {nullptr};
  for (std::size_t i = 0; i < params.size(); ++i) {
    entries.push_back({i, "step", count});
    homes.push_back(nullptr);
    each_slot(specs[i], params[i], [&](const auto& slot, auto& home, SlotKind kind) {
      if (!slot) return;
      entries.push_back({i, slot->name, home ? *home : slot_layout(params[i].value, *slot, kind)});
      homes.push_back(&home);
    });
  }
  const auto room = [&](std::size_t e) {
    return homes[e] != nullptr && *homes[e] ? 0 : round_up(bytes_of(entries[e].tensor), kAlignment);
  };
  std::size_t size = kAlignment;
  for (std::size_t e = 0; e < entries.size(); ++e) size += room(e);

  char* next = static_cast<char*>(allocate(size));
  next += -reinterpret_cast<std::uintptr_t>(next) % kAlignment;
  for (std::size_t e = 0; e < entries.size(); ++e) {
    if (homes[e] != nullptr && *homes[e]) continue;
    Tensor& tensor = entries[e].tensor;
    tensor.data = std::exchange(next, next + room(e));
    if (homes[e] != nullptr) {
      *homes[e] = tensor;
    } else if (e > 0) {
      params[entries[e].param].step = static_cast<std::int64_t*>(tensor.data);
    }
  }
  return entries;
}

void restart_state(std::span<const Tensor> blocks, std::span<const Parameter> params,
                   const Context& context) {
  const Backend backend(blocks[0].device, context);
  for (const Tensor& block : blocks) backend.fill_zero(block.data, bytes_of(block));
  std::vector<Tensor> weights;
  std::vector<Tensor> averages;
  for (const Parameter& param : params) {
    if (!param.ema) continue;
    weights.push_back(param.value);
    backend.fill_zero(averages.emplace_back(*param.ema).data, bytes_of(*param.ema));
  }
  if (!averages.empty()) accumulate_grads(weights, averages, 1, context);
}

}  // namespace optimcore::detail
