#include "optim/state/slots.h"

#include "core/check.h"
#include "core/layout.h"
#include "optim/state/encodings/block_dynamic.h"

namespace optimcore::detail {

std::optional<Dims> scalar_shape(const Dims& /*weight*/, std::int64_t /*unused*/) { return Dims{}; }

std::optional<Dims> flat_slice_shape(const Dims& weight, std::int64_t step) {
  return Dims{ceil_div(layout_of(DType::int8, weight).size(), step)};
}

std::optional<Dims> shape_without_axis(const Dims& weight, std::int64_t axis) {
  std::vector<std::int64_t> shape(weight.begin(), weight.end());
  if (axis <= std::ssize(shape)) shape.erase(shape.end() - axis);
  return Dims(shape);
}

std::optional<Dims> weight_shape(const Dims& weight, std::int64_t /*unused*/) { return weight; }

const char* scales_name(int number) {
  static constexpr std::array kNames = {"scales0", "scales1", "scales2", "scales3",
                                        "scales4", "scales5", "scales6", "scales7"};
  return kNames.at(number);
}

static bool is_as_large_as_weight(const SlotSpec& statistic) {
  return statistic.shape == weight_shape || statistic.shape == flat_slice_shape;
}

/// Counts, scalars and the factors of a matrix are too small to offload, and are read many times.
static bool is_large(const StateSlot& slot) {
  return slot.role == Role::statistic ? is_as_large_as_weight(slot.spec) : slot.role != Role::count;
}

Slots slots_for(const StateDeclaration& declaration, const Tensor& weight) {
  const DType real = compute_dtype(weight.dtype);
  const auto shaped = [&](DType dtype, const Dims& shape) {
    return layout_of(dtype, shape, weight.device);
  };
  const bool all_bfloat16 =
      declaration.format == StateFormat::like_weight && weight.dtype == DType::bfloat16;
  const UsedSlots used = declaration.traced != nullptr
                             ? declaration.traced->used_slots(weight.shape.size())
                             : UsedSlots{~0U, ~0U};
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
    if (!spec.is_used() || (used.moments >> k & 1) == 0) continue;
    const StateDType stored = k == 0 ? declaration.first_moment_dtype : declaration.state_dtype;
    Encoding asked = real == DType::float32 ? encoding_for(stored) : Encoding::full;
    Encoding encoding = std::min(asked, encoding_for(spec.coarsest));
    if (all_bfloat16) asked = encoding = Encoding::bfloat16;
    if (declaration.format == StateFormat::block_dynamic)
      asked = encoding = Encoding::block_dynamic;
    const auto add = [&]<class E>(E) {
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
    };
    encoding == Encoding::block_dynamic ? add(BlockDynamicEncoding{})
                                        : dispatch_encoding(encoding, add);
  }
  for (int k = 0; k < std::ssize(declaration.statistics); ++k) {
    const SlotSpec& spec = declaration.statistics[k];
    const auto shape = spec.shape(weight.shape, spec.shape_argument);
    if (!shape || !spec.is_used() || (used.statistics >> k & 1) == 0) continue;
    const bool is_narrow = all_bfloat16 && is_as_large_as_weight(spec);
    const DType dtype = spec.always_float64 ? DType::float64 : is_narrow ? DType::bfloat16 : real;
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
  if (slot.spec.shape == shape_without_axis) return {-slot.spec.shape_argument};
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
