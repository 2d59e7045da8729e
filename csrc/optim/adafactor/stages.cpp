// Adafactor's stages: its statistics, a pass that measures the direction, and one that takes it.
#include "optim/adafactor/statistics.h"
#include "optim/rule_schema.h"
#include "optim/rules/list.h"

namespace optimcore::detail {
namespace {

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

  void count_kernels(StepStatistics& statistics) const override {
    statistics.compressed += compressed_count_;
    statistics.full_precision += active_count_ - compressed_count_;
  }

  void plan(Executor& executor, const StepInputs& inputs) override {
    require_exchange_for_shards(executor, inputs);
    // The two tables with gradients' addresses go first, as only what has changed is uploaded.
    executor.plan_reduce<MeasureStep>(measure_, sums_, list_);
    factored_.plan(executor, inputs);
    plan_coefficients<Named>(executor, inputs);
    executor.plan_map<ApplyFull>(full_, list_,
                                 [&](std::size_t i) { return is_active(i) && !is_compressed(i); });
    executor.plan_map<ApplyCompressed>(
        general_, list_, [&](std::size_t i) { return is_active(i) && is_compressed(i); });
  }

  void run(Executor& executor, const double* squares, Part /*part*/) override {
    compute_coefficients(executor, squares);
    factored_.run(executor, prepare_.coefficients);
    executor.reduce(with_factors<MeasureStep>(), measure_, sums_);
    executor.decide(FindStepSizes{{}, prepare_, factored_.stacks(), sums_.per_entry}, nullptr,
                    measure_.entry_count);
    executor.map(with_factors<ApplyFull>(), full_, Order::backwards);
    executor.map(with_factors<ApplyCompressed>(), general_, Order::backwards);
  }

 private:
  using ApplyFull = ApplyDirection<FullPrecision>;
  using ApplyCompressed = ApplyDirection<CompressedFor<AdafactorFormula>>;

  template <class K>
  K with_factors() const {
    K made = kernel<K>();
    made.stacks = factored_.stacks();
    made.row_factors = factored_.row_factors();
    made.stride_table = measure_.stride_table;
    return made;
  }

  FactoredStatistics factored_;
  Pass<kOperands> measure_{}, full_{}, general_{};
  Sums sums_{};
};

}  // namespace

OPTIMCORE_DEFINE_SCHEMA(Adafactor, AdafactorStages)
OPTIMCORE_DEFINE_SCHEMA(TransformersAdafactor, AdafactorStages)

}  // namespace optimcore::detail
