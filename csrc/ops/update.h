// What follows a step's decision. Each kind is planned before the executor commits, then run.
#pragma once

#include "cpu/trust.h"
#include "cuda/trust.h"
#include "ops/executor.h"
#include "ops/step.h"

namespace optimcore::detail {

template <class Rule, class Keeping>
class Update {
 public:
  Update(Executor& executor, const Worklist<kStepOperands>& work, DecideStep<Rule>& /*decision*/) {
    executor.plan_map<Apply<Rule, Keeping>>(pass_, work);
  }

  void run(Executor& executor, const DecideStep<Rule>& decision, Part /*part*/) {
    executor.map(Apply<Rule, Keeping>{{{}, decision.orders, decision.narrow}}, pass_,
                 Order::backwards);
  }

 private:
  Pass<kStepOperands> pass_{};
};

template <TrustRule Rule, class Keeping>
class Update<Rule, Keeping> {
 public:
  Update(Executor& executor, const Worklist<kStepOperands>& work, DecideStep<Rule>& decision)
      // Under a hook no ratio is known until it has seen all the sums.
      : whole_passes_(executor.has_reduce_hook() || (executor.is_cuda() && !Keeping::kIsPlain)) {
    executor.plan_reduce<Advance<Rule, Keeping>>(step_.pass, step_.sums, work, cuda::kTile);
    executor.reserve(step_.settle.ratios, work.items.size());
    if (whole_passes_) {
      executor.plan_map<Finish<Rule, Keeping>>(second_, work);
    } else if constexpr (cuda::kBuilt) {
      if (executor.is_cuda()) plan_on_chip(executor, work, decision);
    }
  }

  void run(Executor& executor, const DecideStep<Rule>& decision, Part part) {
    step_.settle = {
        {}, decision.members, decision.groups, step_.sums.per_item, step_.settle.ratios};
    step_.advance.orders = step_.finish.orders = decision.orders;
    step_.advance.narrow = step_.finish.narrow = decision.narrow;
    step_.finish.ratios = step_.settle.ratios;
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
      cpu::step_in_batches(step_, executor.threads());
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
    executor.plan_map<Finish<Rule, Keeping>>(second_, work, [&](const Item<kStepOperands>& item) {
      return !cuda::fits_on_chip(item, capacity);
    });
  }

  bool whole_passes_;
  TrustStep<Rule, Keeping> step_{};
  Pass<kStepOperands> second_{};  ///< Over the items that the first leaves unfinished.
  cuda::Rendezvous rendezvous_{};
};

}  // namespace optimcore::detail
