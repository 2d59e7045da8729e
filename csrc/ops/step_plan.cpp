#include "ops/step_plan.h"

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

/// The results of a step, which are somewhere else each time.
void add_results(Checker& check, Footprint& footprint, const StepOptions& options) {
  if (options.norm_out) {
    check.valid({"norm_out"}, *options.norm_out);
    footprint.write({"norm_out"}, *options.norm_out);
  }
  footprint.write({"skipped_out"}, options.skipped_out, sizeof(bool));
  footprint.write({"step_count"}, options.step_count, sizeof(std::int64_t));
}

}  // namespace

StateSpec state_spec_for(const MomentNames& moments, DType weight) {
  StateSpec spec;
  for (int k = 0; k < kMaxMoments; ++k) {
    if (moments[k] != nullptr) spec.moments[k] = Slot{moments[k], compute_dtype(weight)};
  }
  if (weight == DType::bfloat16) spec.master = Slot{"master_remainder", DType::int16};
  if (weight == DType::float16) spec.master = Slot{"master", DType::float32};
  return spec;
}

void StepPlan::update(Checker& check, std::span<const Parameter> params,
                      std::span<const MomentNames> moments, const StepOptions& options) {
  if (params.empty()) check.fail({"params"}, "must hold at least one tensor");
  check.floating({"params", 0}, params[0].value);
  const bool was_valid = std::exchange(valid_, false);
  if (note_signature(params, moments) && was_valid && follow_gradients(params)) {
    valid_ = true;
    Footprint results(check, 3);
    add_results(check, results, options);
    results.check_disjoint();
    if (std::ranges::all_of(results.targets(), [&](Span span) { return is_clear(span); })) return;
  }
  valid_ = false;
  Footprint footprint(check, 4 * params.size() + 3);
  list_work(check, footprint, params, moments);
  written_ = Territory(footprint.targets());
  add_results(check, footprint, options);
  footprint.check_disjoint();
  valid_ = true;
}

bool StepPlan::note_signature(std::span<const Parameter> params,
                              std::span<const MomentNames> moments) {
  Overwriter signature(signature_);
  signature.put(moments.size());
  for (const MomentNames& names : moments) {
    for (const char* name : names) signature.put(name);
  }
  for (const Parameter& param : params) {
    signature.put(param.value);
    signature.put(param.grad ? param.group + 1 : 0);
    if (!param.grad) continue;
    signature.put(*param.grad, 15);  // Its alignment decides which loops it takes.
    signature.put(param.step);
    const auto state = [&](const std::optional<Tensor>& tensor) {
      signature.put(static_cast<std::uint64_t>(tensor.has_value()));
      if (tensor) signature.put(*tensor);
    };
    state(param.master);
    std::ranges::for_each(param.moments, state);
  }
  return signature.finish_unchanged();
}

/// False if a gradient has moved to a place that needs a closer look.
bool StepPlan::follow_gradients(std::span<const Parameter> params) {
  for (std::size_t i = 0; i < params.size(); ++i) {
    char*& known = work.items[i].data[kGrad];
    if (!params[i].grad || params[i].grad->data == known) continue;
    known = static_cast<char*>(params[i].grad->data);
    gradients_[i] = span_of(*params[i].grad);
    if (known == nullptr || written_.touches(gradients_[i])) return false;
  }
  return true;
}

bool StepPlan::is_clear(Span span) const {
  return !written_.touches(span) &&
         std::ranges::none_of(gradients_, [&](Span gradient) { return gradient.touches(span); });
}

void StepPlan::list_work(Checker& check, Footprint& footprint, std::span<const Parameter> params,
                         std::span<const MomentNames> moments) {
  work = Worklist<kStepOperands>(params.size());
  members.assign(params.size(), {});
  gradients_.assign(params.size(), {});
  for (std::size_t i = 0; i < params.size(); ++i) {
    const Parameter& param = params[i];
    check.floating({"params", i}, param.value);
    if (!param.grad) continue;
    check.partner({"grads", i}, *param.grad, param.value);
    footprint.write({"params", i}, param.value);
    // Each element is read before it is written, so a weight may be its own gradient.
    if (!same_view(*param.grad, param.value)) footprint.read({"grads", i}, *param.grad);
    gradients_[i] = span_of(*param.grad);
  }

  for (std::size_t i = 0; i < params.size(); ++i) {
    const Parameter& param = params[i];
    if (!param.grad) {
      work.add_empty();
      continue;
    }
    if (param.group >= moments.size()) {
      check.fail({"params", i, "group"}, "must be below " + std::to_string(moments.size()) +
                                             ", got " + std::to_string(param.group));
    }
    if (param.step == nullptr) check.fail({"params", i, "step"}, "must point to a step count");
    footprint.write({"params", i, "step"}, param.step, sizeof(std::int64_t));

    const auto state = [&](const std::optional<Slot>& slot,
                           const std::optional<Tensor>& tensor) -> const Tensor* {
      if (!slot) return nullptr;
      const Name name{"params", i, slot->name};
      if (!tensor) check.fail(name, "is needed for this dtype and these options, but is missing");
      check.like(name, *tensor, param.value.shape, slot->dtype);
      footprint.write(name, *tensor);
      return &*tensor;
    };
    const StateSpec spec = state_spec_for(moments[param.group], param.value.dtype);
    std::array<const Tensor*, kStepOperands> operands = {&param.value, &*param.grad};
    operands[kMaster] = state(spec.master, param.master);
    for (int k = 0; k < kMaxMoments; ++k) {
      operands[kMoment + k] = state(spec.moments[k], param.moments[k]);
    }
    work.add(operands);
    members[i] = {param.step, static_cast<std::uint32_t>(param.group)};
  }
}

}  // namespace optimcore::detail
