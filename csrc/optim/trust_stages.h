// The stages of a rule with a trust ratio: its coefficients, a pass that measures, and one that
// moves the weights. Each backend orders the two passes so that the second finds its data on chip.
#pragma once

#include "optim/cpu/trust.h"
#include "optim/cuda/trust.h"
#include "optim/rule_tables.h"

namespace optimcore::detail {

template <class Rule>
class TrustRatioStages final : public RuleTables<Rule> {
 public:
  static constexpr bool kNeedsWholeTensors = true;

  void count_kernels(StepStatistics& statistics) const override {
    (any_compressed() ? statistics.compressed : statistics.full_precision) += this->active_count_;
  }

  void plan(Executor& executor, const StepInputs& inputs) override {
    this->plan_coefficients(executor, inputs);
    executor.on_cuda([&](auto /*stream*/) { scratch_.capacity = cuda::on_chip_capacity<Rule>(); });
    is_tracked_ = inputs.tracker.is_on();
    inputs.tracker.follow(second_.tallies, any_compressed()
                                               ? plan_passes<CompressedFor<Rule>>(executor)
                                               : plan_passes<FullPrecision>(executor));
  }

  void run(Executor& executor, const double* squares, const Task& /*task*/) override {
    this->compute_coefficients(executor, squares);
    if (any_compressed()) return run_passes<CompressedFor<Rule>>(executor);
    run_passes<FullPrecision>(executor);
  }

 private:
  bool any_compressed() const { return this->compressed_count_ > 0; }

  /// With shards no ratio is known until all the sums have been through one all-reduce. Tallies
  /// too are taken only in a whole pass.
  bool takes_whole_passes(const Executor& executor) const {
    return is_tracked_ || executor.communicator().has_shards() ||
           (executor.is_cuda() && (any_compressed() || scratch_.capacity == 0));
  }

  /// Returns the chunks of the second.
  template <class Policy>
  Executor::FirstChunks plan_passes(Executor& executor) {
    const auto& list = this->list_;
    executor.plan_reduce<Advance<Rule, Policy>>(first_, sums_, list, cuda::kTile);
    executor.reserve(ratios_, list.entries.size());
    std::int64_t fused = -1;  // Tensors up to this size take both passes at once.
    const bool on_chip = !takes_whole_passes(executor) && executor.on_cuda([&](auto /*stream*/) {
      fused = scratch_.capacity;
      executor.reserve(this->prepare_.counters, 1 + list.entries.size());
      executor.reserve(scratch_.deferred, first_.chunk_count);
    });
    if (!takes_whole_passes(executor) && !on_chip)
      fused = cpu::largest_unshared(list.elements, executor.threads());
    return executor.plan_map<Finish<Rule, Policy>>(second_, list, [&](std::size_t i) {
      return on_chip ? !cuda::fits_on_chip(list.entries[i], fused) : list.entries[i].count > fused;
    });
  }

  template <class Policy>
  void run_passes(Executor& executor) {
    const PrepareStep<Rule>& prepared = this->prepare_;
    TrustStep<Rule, Policy> step{
        this->template kernel<Advance<Rule, Policy>>(),
        {{}, prepared.params, prepared.groups.options, sums_.per_entry, ratios_},
        this->template kernel<Finish<Rule, Policy>>(),
        first_,
        sums_};
    step.finish.ratios = {ratios_};
    if (takes_whole_passes(executor)) {
      executor.reduce(step.advance, first_, sums_);
      executor.decide(step.trust_ratio, nullptr, first_.entry_count);
    } else if (!executor.is_cuda()) {
      return cpu::step_cache_blocked(step, second_, executor.threads());
    } else if constexpr (!Policy::kIsCompressed) {
      scratch_.counters = prepared.counters;
      executor.on_cuda([&](auto stream) { cuda::step_on_chip(step, scratch_, stream); });
    }
    executor.map(step.finish, second_, Order::backwards);
  }

  Pass<kStepOperands<Rule>> first_{};
  Pass<kStepOperands<Rule>> second_{};  ///< Over the tensors that need a pass of its own for this.
  Sums sums_{};
  double* ratios_ = nullptr;
  bool is_tracked_ = false;
  cuda::OnChipScratch scratch_{};
};

}  // namespace optimcore::detail
