// What follows a step's decision. Each kind is planned before the executor commits, then run.
#pragma once

#include "core/executor.h"
#include "optim/cpu/trust.h"
#include "optim/cuda/trust.h"
#include "optim/step.h"
#include "optim/step_plan.h"

namespace optimcore::detail {

template <class Rule, class Policy>
class Update {
 public:
  Update(Executor& executor, const StepPlan& plan, DecideStep<Rule>& /*decision*/) {
    std::vector<bool> taken(Policy::kIsPlain ? 0 : plan.work.entries.size());
    if (!Policy::kIsPlain && executor.is_cuda()) {
      plan_lean<DType::bfloat16>(executor, plan, lean_[0], taken);
      plan_lean<DType::int8>(executor, plan, lean_[1], taken);
    }
    executor.plan_map<Apply<Rule, Policy>>(
        pass_, plan.work, [&](std::size_t i) { return Policy::kIsPlain || !taken[i]; });
  }

  void run(Executor& executor, const DecideStep<Rule>& decision, Part /*part*/) {
    run_lean<DType::bfloat16>(executor, decision, lean_[0]);
    run_lean<DType::int8>(executor, decision, lean_[1]);
    executor.map(Apply<Rule, Policy>{{{}, decision.orders, decision.narrow}}, pass_,
                 Order::backwards);
  }

 private:
  template <DType kState>
  static void plan_lean(Executor& executor, const StepPlan& plan, Pass<kStepOperands>& pass,
                        std::vector<bool>& taken) {
    executor.plan_map<ApplyLean<Rule, kState>>(pass, plan.work, [&](std::size_t i) {
      const bool suits = Lean<kState>::template suits<Rule>(plan.work.entries[i],
                                                            plan.narrow_members[i].logical == 0);
      if (suits) taken[i] = true;
      return suits;
    });
  }

  template <DType kState>
  static void run_lean(Executor& executor, const DecideStep<Rule>& decision,
                       const Pass<kStepOperands>& pass) {
    if (pass.chunk_count == 0) return;
    const ApplyLean<Rule, kState> kernel{{{{}, decision.orders, decision.narrow}}};
    executor.on_cuda([&](auto stream) { cuda::map(kernel, pass, true, stream); });
  }

  Pass<kStepOperands> pass_{};
  std::array<Pass<kStepOperands>, 2> lean_{};
};

template <TrustRule Rule, class Policy>
class Update<Rule, Policy> {
 public:
  Update(Executor& executor, const StepPlan& plan, DecideStep<Rule>& decision)
      // Under a hook no ratio is known until it has seen all the sums.
      : whole_passes_(executor.has_reduce_hook() || (executor.is_cuda() && !Policy::kIsPlain)) {
    const auto& work = plan.work;
    executor.plan_reduce<Advance<Rule, Policy>>(step_.pass, step_.sums, work, cuda::kTile);
    executor.reserve(step_.trust_ratio.ratios, work.entries.size());
    if (whole_passes_) {
      executor.plan_map<Finish<Rule, Policy>>(second_, work);
    } else if (!executor.is_cuda()) {
      const std::int64_t most = cpu::largest_unshared(work.elements, executor.threads());
      executor.plan_map<Finish<Rule, Policy>>(
          second_, work, [&](std::size_t i) { return work.entries[i].count > most; });
    } else if constexpr (cuda::kBuilt) {
      plan_on_chip(executor, work, decision);
    }
  }

  void run(Executor& executor, const DecideStep<Rule>& decision, Part part) {
    step_.trust_ratio = {
        {}, decision.members, decision.groups, step_.sums.per_entry, step_.trust_ratio.ratios};
    step_.advance.orders = step_.finish.orders = decision.orders;
    step_.advance.narrow = step_.finish.narrow = decision.narrow;
    step_.finish.ratios = {step_.trust_ratio.ratios};
    scratch_.counters = decision.counters;
    if (whole_passes_) {
      if (part == Part::second) {
        executor.combine_shards<Advance<Rule, Policy>>(step_.pass, step_.sums);
      } else {
        executor.reduce(step_.advance, step_.pass, step_.sums);
      }
      if (part == Part::first) return;
      executor.decide(step_.trust_ratio, nullptr, step_.pass.entry_count);
    } else if (!executor.is_cuda()) {
      return cpu::step_cache_blocked(step_, second_, executor.threads());
    } else if constexpr (Policy::kIsPlain) {
      executor.on_cuda([&](auto stream) { cuda::step_on_chip(step_, scratch_, stream); });
    }
    executor.map(step_.finish, second_, Order::backwards);
  }

 private:
  void plan_on_chip(Executor& executor, const TensorList<kStepOperands>& work,
                    DecideStep<Rule>& decision) {
    const std::int64_t capacity = scratch_.capacity = cuda::on_chip_capacity<Rule>();
    executor.reserve(decision.counters, 1 + work.entries.size());
    executor.reserve(scratch_.deferred, step_.pass.chunk_count);
    executor.plan_map<Finish<Rule, Policy>>(second_, work, [&](std::size_t i) {
      return !cuda::fits_on_chip(work.entries[i], capacity);
    });
  }

  bool whole_passes_;
  TrustStep<Rule, Policy> step_{};
  Pass<kStepOperands> second_{};  ///< Over the entries that need a second pass by all threads.
  cuda::OnChipScratch scratch_{};
};

}  // namespace optimcore::detail
