// Which state a parameter needs, and how each piece is laid out.
#pragma once

#include "ops/layout.h"
#include "rules/rule.h"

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

}  // namespace optimcore::detail
