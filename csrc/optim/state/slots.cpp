#include "optim/state/slots.h"

#include "core/check.h"
#include "core/layout.h"

namespace optimcore::detail {

std::optional<Dims> scalar_shape(const Dims& /*weight*/, std::int64_t /*unused*/) { return Dims{}; }

std::optional<Dims> flat_slice_shape(const Dims& weight, std::int64_t step) {
  return Dims{ceil_div(layout_of(DType::int8, weight).size(), step)};
}

std::optional<Dims> weight_shape(const Dims& weight, std::int64_t /*unused*/) { return weight; }

const char* scales_name(int number) {
  static constexpr std::array kNames = {"scales0", "scales1", "scales2", "scales3",
                                        "scales4", "scales5", "scales6", "scales7"};
  return kNames.at(number);
}

/// Counts, scalars and the factors of a matrix are too small to offload, and are read many times.
static bool is_large(const StateSlot& slot) {
  if (slot.role != Role::statistic) return slot.role != Role::count;
  return slot.spec.shape == weight_shape || slot.spec.shape == flat_slice_shape;
}

Slots slots_for(const StateDeclaration& declaration, const Tensor& weight) {
  const DType real = compute_dtype(weight.dtype);
  const auto shaped = [&](DType dtype, const Dims& shape) {
    return layout_of(dtype, shape, weight.device);
  };
  Slots slots = {{{"step"}, Role::count, 0, Encoding::full, shaped(DType::int64, {})}};
  if (!declaration.uses_count) slots[0].spec.used_if = true;  // A checkpoint may lack it.
  const auto add_optional = [&](const char* name, Role role, DType dtype) {
    slots.push_back({{.name = name, .used_if = true}, role, 0, {}, dense_like(weight, dtype)});
  };

  if (declaration.weight_update == WeightUpdate::master) {
    if (weight.dtype == DType::bfloat16)
      add_optional("master_remainder", Role::master, DType::int16);
    if (weight.dtype == DType::float16) add_optional("master", Role::master, DType::float32);
  }
  for (int k = 0; k < std::ssize(declaration.moments); ++k) {
    const SlotSpec& spec = declaration.moments[k];
    if (!spec.is_used()) continue;
    const StateDType stored = k == 0 ? declaration.first_moment_dtype : declaration.state_dtype;
    const Encoding asked = real == DType::float32 ? encoding_for(stored) : Encoding::full;
    const Encoding encoding = std::min(asked, encoding_for(spec.coarsest));
    dispatch_encoding(encoding, [&]<class E>(E) {
      const DType dtype = encoding != Encoding::full ? E::kDType : real;
      slots.push_back({spec, Role::moment, k, encoding, dense_like(weight, dtype), false, asked});
      if constexpr (E::kBlock > 0) {
        slots.push_back({{.name = scales_name(k), .used_if = spec.used_if},
                         Role::scales,
                         k,
                         encoding,
                         shaped(E::kScaleDType, {ceil_div(weight.size(), E::kBlock)}),
                         false,
                         encoding});
      }
    });
  }
  for (int k = 0; k < std::ssize(declaration.statistics); ++k) {
    const SlotSpec& spec = declaration.statistics[k];
    const auto shape = spec.shape(weight.shape, spec.shape_argument);
    if (!shape || !spec.is_used()) continue;
    const DType dtype = spec.always_float64 ? DType::float64 : real;
    const Tensor layout =
        spec.shape == weight_shape ? dense_like(weight, dtype) : shaped(dtype, *shape);
    slots.push_back({spec, Role::statistic, k, {}, layout});
  }
  if (declaration.has_average) add_optional("ema", Role::average, real);
  for (StateSlot& slot : slots) {
    slot.is_offloaded = declaration.offloads && weight.device.is_cuda() && is_large(slot);
    if (slot.is_offloaded) slot.layout.device = Device::cpu();
  }
  return slots;
}

Dims summed_axes(const StateSlot& slot) {
  if (slot.role != Role::statistic || !slot.follows_weight()) return {};
  Dims twos = slot.layout.shape;
  std::ranges::fill(twos, 2);
  const Dims shape = slot.spec.shape(twos, slot.spec.shape_argument).value();
  std::vector<std::int64_t> axes;
  for (std::int64_t axis = 0; axis < std::ssize(shape); ++axis) {
    if (shape[axis] == 1) axes.push_back(axis);
  }
  return Dims(axes);
}

Slots group_slots_for(const StateDeclaration& declaration, Device device) {
  Slots slots;
  for (SlotSpec spec : declaration.group_statistics) {
    spec.shape = scalar_shape;
    const auto number = static_cast<int>(slots.size());
    slots.push_back({spec, Role::statistic, number, {}, layout_of(DType::float64, {}, device)});
  }
  return slots;
}

}  // namespace optimcore::detail
