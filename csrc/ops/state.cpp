#include "ops/state.h"

#include "ops/check.h"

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
  return layout_of(slot.dtype, {parts(weight.size(), kStateBlock)}, weight.device);
}

}  // namespace optimcore::detail
