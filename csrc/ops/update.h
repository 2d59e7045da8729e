// What follows a step's decision. Each kind is planned before the executor commits, then run.
#pragma once

#include "cpu/trust.h"
#include "cuda/trust.h"
#include "ops/executor.h"

namespace optimcore::detail {

template <class Rule>
class Update {
 public:
  Update(Executor& executor, const Worklist<kStepOperands>& work, DecideStep<Rule>& /*decision*/) {
    executor.plan_map<Apply<Rule>>(pass_, work);
  }

  void run(Executor& executor, const DecideStep<Rule>& decision) {
    executor.map(Apply<Rule>{{{}, decision.orders}}, pass_, Order::backwards);
  }

 private:
  Pass<kStepOperands> pass_{};
};

template <TrustRule Rule>
class Update<Rule> {
 public:
  Update(Executor& executor, const Worklist<kStepOperands>& work, DecideStep<Rule>& decision) {
    executor.plan_reduce<Advance<Rule>>(step_.pass, step_.sums, work, cuda::kTile);
    executor.reserve(step_.settle.ratios, work.items.size());
    if (executor.has_reduce_hook()) {
      executor.plan_map<Finish<Rule>>(second_, work);
      return;
    }
    if constexpr (cuda::kBuilt) {
      if (!executor.is_cuda()) return;
      executor.reserve(decision.counters, 1 + work.items.size());
      plan_on_chip(executor, work);
    }
  }

  void run(Executor& executor, const DecideStep<Rule>& decision) {
    step_.settle = {
        {}, decision.members, decision.groups, step_.sums.per_item, step_.settle.ratios};
    step_.advance.orders = step_.finish.orders = decision.orders;
    step_.finish.ratios = step_.settle.ratios;
    rendezvous_.counters = decision.counters;
    if (executor.has_reduce_hook()) {
      // No ratio is known until the hook has seen all the sums.
      executor.reduce(step_.advance, step_.pass, step_.sums);
      executor.decide(step_.settle, nullptr, step_.pass.item_count);
    } else if (!executor.on_cuda(
                   [&](auto stream) { cuda::step_on_chip(step_, rendezvous_, stream); })) {
      cpu::step_in_batches(step_, executor.threads());
    }
    executor.map(step_.finish, second_, Order::backwards);
  }

 private:
  void plan_on_chip(Executor& executor, const Worklist<kStepOperands>& work) {
    const std::int64_t capacity = rendezvous_.capacity = cuda::on_chip_capacity<Rule>();
    executor.reserve(rendezvous_.deferred, step_.pass.chunk_count);
    executor.plan_map<Finish<Rule>>(second_, work, [&](const Item<kStepOperands>& item) {
      return !cuda::fits_on_chip(item, capacity);
    });
  }

  TrustStep<Rule> step_{};
  Pass<kStepOperands> second_{};  ///< Over the items that the first leaves unfinished.
  cuda::Rendezvous rendezvous_{};
};

}  // namespace optimcore::detail
