#include "ops/step_plan.h"

#include "ops/overlap.h"

namespace optimcore::detail {
namespace {

Verdict plan_verdict(Checker& check, Footprint& footprint, const StepOptions& options) {
  Verdict verdict{};
  if (options.norm_out) {
    verdict.norm_out = check.output({"norm_out"}, *options.norm_out, {});
    footprint.write({"norm_out"}, *options.norm_out);
  }
  verdict.grad_scale = check.scalar({"grad_scale"}, options.grad_scale.value_or(1.0), kPositive);
  if (options.grad_norm) {
    // NaN is a norm like any other: it is how a caller reports a bad gradient in some shard.
    const Scalar& norm = *options.grad_norm;
    const bool on_host =
        norm.data == nullptr || (!norm.device.is_cuda() && is_floating(norm.dtype));
    verdict.given_norm = on_host && std::isnan(read(norm))
                             ? Scalar(read(norm))
                             : check.scalar({"grad_norm"}, norm, kLimit);
    verdict.norm_is_given = true;
  }
  verdict.max_norm = options.max_grad_norm.value_or(kInfinity);
  check.number({"max_grad_norm"}, verdict.max_norm, kLimit);
  verdict.skip_nonfinite = options.skip_nonfinite;
  verdict.skipped_out = options.skipped_out;
  verdict.step_count = options.step_count;
  footprint.write({"skipped_out"}, options.skipped_out, sizeof(bool));
  footprint.write({"step_count"}, options.step_count, sizeof(std::int64_t));
  return verdict;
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

StepPlan plan_step(Checker& check, std::span<const Parameter> params,
                   std::span<const MomentNames> moments, const StepOptions& options) {
  if (params.empty()) check.fail({"params"}, "must hold at least one tensor");
  StepPlan plan{Worklist<kStepOperands>(params.size()), {}, {}, false};
  plan.members.reserve(params.size());
  Footprint footprint(check, 4 * params.size() + 3);

  for (std::size_t i = 0; i < params.size(); ++i) {
    const Parameter& param = params[i];
    check.floating({"params", i}, param.value);
    if (!param.grad) continue;
    check.partner({"grads", i}, *param.grad, param.value);
    footprint.write({"params", i}, param.value);
    // Each element is read before it is written, so a weight may be its own gradient.
    if (!same_view(*param.grad, param.value)) footprint.read({"grads", i}, *param.grad);
  }

  for (std::size_t i = 0; i < params.size(); ++i) {
    const Parameter& param = params[i];
    if (!param.grad) {
      plan.work.add_empty();
      plan.members.push_back({});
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
      check.dtype(name, *tensor, slot->dtype);
      check.valid(name, *tensor);
      check.shape(name, *tensor, param.value.shape);
      footprint.write(name, *tensor);
      return &*tensor;
    };
    const StateSpec spec = state_spec_for(moments[param.group], param.value.dtype);
    std::array<const Tensor*, kStepOperands> operands = {&param.value, &*param.grad};
    operands[kMaster] = state(spec.master, param.master);
    for (int k = 0; k < kMaxMoments; ++k) {
      operands[kMoment + k] = state(spec.moments[k], param.moments[k]);
    }
    plan.work.add(operands);
    plan.members.push_back({param.step, static_cast<std::uint32_t>(param.group)});
  }

  plan.verdict = plan_verdict(check, footprint, options);
  plan.measures =
      !options.grad_norm && (options.max_grad_norm || options.skip_nonfinite || options.norm_out);
  footprint.check_disjoint();
  return plan;
}

}  // namespace optimcore::detail
