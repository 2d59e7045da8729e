// Which state a parameter needs, and how it is laid out and started.
#pragma once

#include <functional>
#include <span>

#include "core/check.h"
#include "core/layout.h"
#include "optim/rules/rule.h"

namespace optimcore::detail {

/// All that a group's options say about its state.
struct Needs {
  MomentNames moments{};
  Storage storage;

  bool is_plain() const {
    return storage.weight_update == WeightUpdate::master &&
           storage.state_dtype == StateDType::float32;
  }
  StateSpec for_weight(DType weight) const;
};

template <class Rule>
Needs needs_of(const typename Rule::Options& options) {
  return {Rule::moments(options), options.storage};
}

enum class SlotKind : std::uint8_t { elementwise, scales, average };

/// Calls `use(slot, the parameter's place for it, kind)` for every slot, also the absent ones.
template <class P, class Use>
void each_slot(const StateSpec& spec, P& param, Use use) {
  use(spec.master, param.master, SlotKind::elementwise);
  for (int k = 0; k < kMaxMoments; ++k) {
    use(spec.moments[k], param.moments[k], SlotKind::elementwise);
    use(spec.scales[k], param.scales[k], SlotKind::scales);
  }
  use(spec.ema, param.ema, SlotKind::average);
}

/// The best view for a slot, without memory yet.
Tensor slot_layout(const Tensor& weight, Slot slot, SlotKind kind);

/// Refuses weights that no step could take.
void check_weights(Checker& check, std::span<const Parameter> params);

/// One tensor of state, dense in some axis order.
struct StateEntry {
  std::size_t param;  ///< `Name::kWhole` for the count of the optimizer's own steps.
  const char* name;
  Tensor tensor;
};

/// Fills all empty slots and counts of `params` from one block, which `allocate(bytes)` supplies.
/// Returns a count for the optimizer, and then all the state of `params`.
std::vector<StateEntry> place_state(std::span<Parameter> params, std::span<const StateSpec> specs,
                                    const std::function<void*(std::size_t)>& allocate);

/// Zeroes such `blocks`, and makes each average a copy of its weight.
void restart_state(std::span<const Tensor> blocks, std::span<const Parameter> params,
                   const Context& context);

}  // namespace optimcore::detail
