// Adafactor's stages: its statistics, a pass that measures the direction, and one that takes it.
#include "optim/adafactor/kernels.h"
#include "optim/adafactor/statistics.h"
#include "optim/rule_schema.h"
#include "optim/rules/list.h"

namespace optimcore::detail {
namespace {

using enum StackForm;

/// `Named` is one library's spelling of the formula's options.
template <class Named>
class AdafactorStages final : public RuleTables<AdafactorFormula> {
 public:
  static constexpr bool kNeedsWholeTensors = true;

  void clear(std::size_t expected) override {
    RuleTables::clear(expected);
    factored_.clear(expected);
  }

  void add_idle() override {
    RuleTables::add_idle();
    factored_.add_idle();
  }

  bool add(const ParameterTensors& param) override {
    const bool dense = RuleTables::add(param);
    factored_.add(param, list_indices(param.weight, nullptr, list_.stride_table).strides_at);
    return dense;
  }

  void move_gradient(std::size_t entry, void* data) override {
    RuleTables::move_gradient(entry, data);
    if (is_active(entry)) factored_.move_gradient(entry, data);
  }

  void plan(Executor& executor, const StepInputs& inputs) override {
    require_exchange_for_shards(executor, inputs);
    // The two tables with gradients' addresses go first, as only what has changed is uploaded.
    plan_passes(executor, inputs.tracker, regular_);
    factored_.plan(executor);
    plan_passes(executor, inputs.tracker, row_major_);
    plan_passes(executor, inputs.tracker, general_);
    plan_coefficients<Named>(executor, inputs);
  }

  void run(Executor& executor, const double* squares, const Task& /*task*/) override {
    compute_coefficients(executor, squares);
    factored_.run(executor, prepare_.coefficients);
    double* totals = general_.sums.per_entry = row_major_.sums.per_entry = regular_.sums.per_entry;
    if (!executor.communicator().knows_next()) {
      executor.reduce_locally(with_factors<MeasureStep<general>>(), general_.measure,
                              general_.sums);
      executor.reduce_locally(with_factors<MeasureStep<row_major>>(), row_major_.measure,
                              row_major_.sums);
    }
    executor.reduce(with_factors<MeasureStep<regular>>(), regular_.measure, regular_.sums);
    executor.decide(FindStepSizes{{}, prepare_, factored_.stacks(), totals}, nullptr,
                    list_.entries.size());
    apply(executor, regular_);
    apply(executor, row_major_);
    apply(executor, general_);
  }

 private:
  using Compressed = CompressedFor<AdafactorFormula>;

  /// Over the entries of one form.
  template <StackForm kForm>
  struct Passes {
    Pass<kOperands> measure, full, compressed;
    Sums sums;
  };

  template <StackForm kForm>
  void plan_passes(Executor& executor, NormTracker& tracker, Passes<kForm>& passes) {
    const auto is_ours = [&](std::size_t i) { return factored_.form_of(i) == kForm; };
    executor.plan_reduce<MeasureStep<kForm>>(passes.measure, passes.sums, list_,
                                             MeasureStep<kForm>::kChunk, is_ours);
    const auto full = executor.plan_map<ApplyDirection<FullPrecision, kForm>>(
        passes.full, list_,
        [&](std::size_t i) { return is_ours(i) && is_active(i) && !is_compressed(i); });
    const auto compressed = executor.plan_map<ApplyDirection<Compressed, kForm>>(
        passes.compressed, list_, [&](std::size_t i) {
          return compressed_count_ > 0 && is_ours(i) && is_active(i) && is_compressed(i);
        });
    tracker.follow(passes.full.tallies, full);
    tracker.follow(passes.compressed.tallies, compressed);
  }

  template <StackForm kForm>
  void apply(const Executor& executor, const Passes<kForm>& passes) const {
    executor.map(with_factors<ApplyDirection<FullPrecision, kForm>>(), passes.full,
                 Order::backwards);
    executor.map(with_factors<ApplyDirection<Compressed, kForm>>(), passes.compressed,
                 Order::backwards);
  }

  template <class K>
  K with_factors() const {
    K made = kernel<K>();
    made.stacks = factored_.stacks();
    made.row_factors = factored_.row_factors();
    made.stride_table = regular_.measure.stride_table;
    return made;
  }

  FactoredStatistics factored_;
  Passes<regular> regular_{};
  Passes<row_major> row_major_{};
  Passes<general> general_{};
};

}  // namespace

OPTIMCORE_DEFINE_SCHEMA(Adafactor, AdafactorStages)
OPTIMCORE_DEFINE_SCHEMA(TransformersAdafactor, AdafactorStages)

const Schema& optax_adafactor_schema() {
  return make_schema<OptaxAdafactor, AdafactorStages<OptaxAdafactor>>();
}

}  // namespace optimcore::detail
