#include "optim/step_plan.h"

#include <utility>

namespace optimcore::detail {
namespace {

/// Writes words over those that a vector held, and notices any difference.
class Overwriter {
 public:
  explicit Overwriter(std::vector<std::uint64_t>& words) : words_(words) {}

  void put(std::uint64_t word) { put(&word, 1); }
  void put(const void* address) { put(reinterpret_cast<std::uintptr_t>(address)); }
  void put(const Tensor& tensor, std::uintptr_t address_mask = ~std::uintptr_t{0}) {
    const std::array<std::uint64_t, 3> header = {
        reinterpret_cast<std::uintptr_t>(tensor.data) & address_mask,
        tensor.shape.size() << 32 | tensor.strides.size(),
        static_cast<std::uint64_t>(tensor.device.index()) << 16 |
            static_cast<std::uint64_t>(tensor.dtype) << 1 | (tensor.writable ? 1U : 0U)};
    put(header.data(), header.size());
    put(tensor.shape.begin(), tensor.shape.size());
    put(tensor.strides.begin(), tensor.strides.size());
  }

  bool finish_unchanged() {
    const bool same = difference_ == 0 && size_ == words_.size();
    words_.resize(size_);
    return same;
  }

 private:
  template <class Word>
  __attribute__((always_inline)) void put(const Word* from, std::size_t count) {
    if (size_ + count > words_.size()) {
      words_.resize(2 * (size_ + count));
      difference_ = 1;
    }
    std::uint64_t* to = words_.data() + size_;
    std::uint64_t difference = 0;
    for (std::size_t i = 0; i < count; ++i) {
      difference |= to[i] ^ static_cast<std::uint64_t>(from[i]);
      to[i] = static_cast<std::uint64_t>(from[i]);
    }
    difference_ |= difference;
    size_ += count;
  }

  std::vector<std::uint64_t>& words_;
  std::size_t size_ = 0;
  std::uint64_t difference_ = 0;
};

/// These write a signature over `words`, and return whether it is the same.
bool sign(std::span<const Needs> needs, std::vector<std::uint64_t>& words) {
  Overwriter signature(words);
  for (const auto& [moments, storage] : needs) {
    for (const char* name : moments) signature.put(name);
    signature.put(static_cast<std::uint64_t>(storage.weight_update) << 16 |
                  static_cast<std::uint64_t>(storage.state_dtype) << 8 |
                  (storage.ema_decay ? 1U : 0U));
  }
  return signature.finish_unchanged();
}

bool sign(std::span<const Parameter> params, std::vector<std::uint64_t>& words) {
  Overwriter signature(words);
  for (const Parameter& param : params) {
    signature.put(param.value);
    signature.put(param.grad ? param.group + 1 : 0);
    if (!param.grad) continue;
    signature.put(*param.grad, 15);  // Its alignment decides which loops it takes.
    signature.put(param.step);
    std::uint64_t present = 0;
    each_slot({}, param, [&](const auto& /*slot*/, const std::optional<Tensor>& tensor, SlotKind) {
      present = 2 * present + (tensor ? 1 : 0);
      if (tensor) signature.put(*tensor);
    });
    signature.put(present);
  }
  return signature.finish_unchanged();
}

/// The results of a step, which are somewhere else each time.
void add_results(Checker& check, AliasCheck& aliasing, const StepOptions& options) {
  if (options.norm_out) {
    check.valid({"norm_out"}, *options.norm_out);
    aliasing.write({"norm_out"}, *options.norm_out);
  }
  aliasing.write({"skipped_out"}, options.skipped_out, sizeof(bool));
  aliasing.write({"step_count"}, options.step_count, sizeof(std::int64_t));
}

}  // namespace

void StepPlan::update(Checker& check, std::span<const Parameter> params,
                      std::span<const Needs> needs, const StepOptions& options) {
  if (params.empty()) check.fail({"params"}, "must hold at least one tensor");
  check.floating({"params", 0}, params[0].value);
  const bool was_valid = std::exchange(valid_, false);
  const bool same_params = std::exchange(known_unchanged, false) || sign(params, params_signature_);
  if (sign(needs, needs_signature_) && same_params && was_valid && follow_gradients(params)) {
    valid_ = true;
    AliasCheck results(check, 3);
    add_results(check, results, options);
    results.check_disjoint();
    if (std::ranges::all_of(results.targets(), [&](Interval span) { return is_clear(span); }))
      return;
  }
  valid_ = false;
  AliasCheck aliasing(check, 4 * params.size() + 3);
  list_work(check, aliasing, params, needs);
  written_ = IntervalSet(aliasing.targets());
  add_results(check, aliasing, options);
  aliasing.check_disjoint();
  valid_ = true;
}

/// False if a gradient has moved to a place that needs a closer look.
bool StepPlan::follow_gradients(std::span<const Parameter> params) {
  for (std::size_t i = 0; i < params.size(); ++i) {
    char*& known = work.entries[i].data[kGrad];
    if (!params[i].grad || params[i].grad->data == known) continue;
    known = static_cast<char*>(params[i].grad->data);
    gradients_[i] = interval_of(*params[i].grad);
    if (known == nullptr || written_.touches(gradients_[i])) return false;
  }
  return true;
}

bool StepPlan::is_clear(Interval span) const {
  return !written_.touches(span) && std::ranges::none_of(gradients_, [&](Interval gradient) {
    return gradient.touches(span);
  });
}

void StepPlan::list_work(Checker& check, AliasCheck& aliasing, std::span<const Parameter> params,
                         std::span<const Needs> needs) {
  work = TensorList<kStepOperands>(params.size());
  members.assign(params.size(), {});
  narrow_members.assign(std::ranges::all_of(needs, &Needs::is_plain) ? 0 : params.size(), {});
  gradients_.assign(params.size(), {});
  for (std::size_t i = 0; i < params.size(); ++i) {
    const Parameter& param = params[i];
    check.floating({"params", i}, param.value);
    if (!param.grad) continue;
    check.partner({"grads", i}, *param.grad, param.value);
    aliasing.write({"params", i}, param.value);
    // Each element is read before it is written, so a weight may be its own gradient.
    if (!same_view(*param.grad, param.value)) aliasing.read({"grads", i}, *param.grad);
    gradients_[i] = interval_of(*param.grad);
  }

  for (std::size_t i = 0; i < params.size(); ++i) {
    const Parameter& param = params[i];
    if (!param.grad) {
      work.add_empty();
      continue;
    }
    if (param.group >= needs.size()) {
      check.fail({"params", i, "group"}, "must be below " + std::to_string(needs.size()) +
                                             ", got " + std::to_string(param.group));
    }
    if (param.step == nullptr) check.fail({"params", i, "step"}, "must point to a step count");
    aliasing.write({"params", i, "step"}, param.step, sizeof(std::int64_t));

    const StateSpec spec = needs[param.group].for_weight(param.value.dtype);
    each_slot(spec, param, [&](const auto& slot, const auto& tensor, SlotKind kind) {
      if (!slot) return;
      const Name name{"params", i, slot->name};
      if (!tensor) check.fail(name, "is needed for this dtype and these options, but is missing");
      const bool blocks = kind == SlotKind::scales;
      check.like(name, *tensor,
                 blocks ? slot_layout(param.value, *slot, kind).shape : param.value.shape,
                 slot->dtype);
      aliasing.write(name, *tensor);
    });
    const auto operand = [](const auto& slot, const auto& tensor) {
      return slot ? &*tensor : nullptr;
    };
    std::array<const Tensor*, kStepOperands> operands = {&param.value, &*param.grad,
                                                         operand(spec.master, param.master),
                                                         operand(spec.ema, param.ema)};
    for (int k = 0; k < kMaxMoments; ++k)
      operands[kMoment + k] = operand(spec.moments[k], param.moments[k]);
    work.add(operands);
    members[i] = {param.step, static_cast<std::uint32_t>(param.group)};
    if (!narrow_members.empty()) list_narrow(check, i, param, spec);
  }
}

void StepPlan::list_narrow(Checker& check, std::size_t i, const Parameter& param,
                           const StateSpec& spec) {
  const AxisOrder order(param.value);
  const Tensor indices = layout_of(DType::int8, param.value.shape);
  if (!order.is_contiguous(indices)) {
    narrow_members[i].logical = static_cast<std::int64_t>(work.stride_table.size());
    order.append_strides(indices, work.stride_table);
  }
  for (int k = 0; k < kMaxMoments; ++k) {
    if (!spec.scales[k]) continue;
    if (!order.is_contiguous(*param.moments[k])) {
      check.fail({"params", i, spec.moments[k]->name},
                 "is int8, so it must be dense in its weight's axis order, which cannot change");
    }
    const Tensor& scales = *param.scales[k];
    if (!AxisOrder(scales).is_contiguous(scales) ||
        reinterpret_cast<std::uintptr_t>(scales.data) % 2 != 0) {
      check.fail({"params", i, spec.scales[k]->name}, "must be contiguous and aligned");
    }
    narrow_members[i].scales[k] = static_cast<std::uint16_t*>(scales.data);
  }
}

}  // namespace optimcore::detail
