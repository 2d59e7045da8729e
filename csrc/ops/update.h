// What follows a step's decision. Each kind is planned before the executor commits, then run.
#pragma once

#include "cpu/trust.h"
#include "cuda/trust.h"
#include "ops/executor.h"
#include "ops/step.h"
#include "ops/step_plan.h"

namespace optimcore::detail {

template <class Rule, class Keeping>
class Update {
 public:
  Update(Executor& executor, const StepPlan& plan, DecideStep<Rule>& /*decision*/) {
    std::vector<bool> taken(Keeping::kIsPlain ? 0 : plan.work.items.size());
    if (!Keeping::kIsPlain && executor.is_cuda()) {
      plan_lean<DType::bfloat16>(executor, plan, lean_[0], taken);
      plan_lean<DType::int8>(executor, plan, lean_[1], taken);
    }
    executor.plan_map<Apply<Rule, Keeping>>(
        pass_, plan.work, [&](std::size_t i) { return Keeping::kIsPlain || !taken[i]; });
  }

  void run(Executor& executor, const DecideStep<Rule>& decision, Part /*part*/) {
    run_lean<DType::bfloat16>(executor, decision, lean_[0]);
    run_lean<DType::int8>(executor, decision, lean_[1]);
    executor.map(Apply<Rule, Keeping>{{{}, decision.orders, decision.narrow}}, pass_,
                 Order::backwards);
  }

 private:
  template <DType kState>
  static void plan_lean(Executor& executor, const StepPlan& plan, Pass<kStepOperands>& pass,
                        std::vector<bool>& taken) {
    executor.plan_map<ApplyLean<Rule, kState>>(pass, plan.work, [&](std::size_t i) {
      const bool suits = Lean<kState>::template suits<Rule>(plan.work.items[i],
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

template <TrustRule Rule, class Keeping>
class Update<Rule, Keeping> {
 public:
  Update(Executor& executor, const StepPlan& plan, DecideStep<Rule>& decision)
      // Under a hook no ratio is known until it has seen all the sums.
      : whole_passes_(executor.has_reduce_hook() || (executor.is_cuda() && !Keeping::kIsPlain)) {
    const auto& work = plan.work;
    executor.plan_reduce<Advance<Rule, Keeping>>(step_.pass, step_.sums, work, cuda::kTile);
    executor.reserve(step_.settle.ratios, work.items.size());
    if (whole_passes_) {
      executor.plan_map<Finish<Rule, Keeping>>(second_, work);
    } else if (!executor.is_cuda()) {
      const std::int64_t most = cpu::largest_unshared(work.elements, executor.threads());
      executor.plan_map<Finish<Rule, Keeping>>(
          second_, work, [&](std::size_t i) { return work.items[i].count > most; });
    } else if constexpr (cuda::kBuilt) {
      plan_on_chip(executor, work, decision);
    }
  }

  void run(Executor& executor, const DecideStep<Rule>& decision, Part part) {
    step_.settle = {
        {}, decision.members, decision.groups, step_.sums.per_item, step_.settle.ratios};
    step_.advance.orders = step_.finish.orders = decision.orders;
    step_.advance.narrow = step_.finish.narrow = decision.narrow;
    step_.finish.ratios = {step_.settle.ratios};
    rendezvous_.counters = decision.counters;
    if (whole_passes_) {
      if (part == Part::second) {
        executor.combine_shards<Advance<Rule, Keeping>>(step_.pass, step_.sums);
      } else {
        executor.reduce(step_.advance, step_.pass, step_.sums);
      }
      if (part == Part::first) return;
      executor.decide(step_.settle, nullptr, step_.pass.item_count);
    } else if (!executor.is_cuda()) {
      return cpu::step_in_batches(step_, second_, executor.threads());
    } else if constexpr (Keeping::kIsPlain) {
      executor.on_cuda([&](auto stream) { cuda::step_on_chip(step_, rendezvous_, stream); });
    }
    executor.map(step_.finish, second_, Order::backwards);
  }

 private:
  void plan_on_chip(Executor& executor, const Worklist<kStepOperands>& work,
                    DecideStep<Rule>& decision) {
    const std::int64_t capacity = rendezvous_.capacity = cuda::on_chip_capacity<Rule>();
    executor.reserve(decision.counters, 1 + work.items.size());
    executor.reserve(rendezvous_.deferred, step_.pass.chunk_count);
    executor.plan_map<Finish<Rule, Keeping>>(
        second_, work, [&](std::size_t i) { return !cuda::fits_on_chip(work.items[i], capacity); });
  }

  bool whole_passes_;
  TrustStep<Rule, Keeping> step_{};
  Pass<kStepOperands> second_{};  ///< Over the items that need a second pass by all threads.
  cuda::Rendezvous rendezvous_{};
};

}  // namespace optimcore::detail
