// Prodigy's stages: those of an element-wise rule, with its estimate before the last pass.
#include "optim/prodigy/kernels.h"
#include "optim/rule_schema.h"
#include "optim/rules/list.h"

namespace optimcore::detail {
namespace {

/// Every `step`-th element of a row-major tensor.
Tensor flat_slice(const Tensor& tensor, std::int64_t step) {
  Tensor slice = tensor;
  slice.shape = {ceil_div(tensor.size(), step)};
  slice.strides = {step * size_of(tensor.dtype)};
  return slice;
}

/// All groups share one estimate, which has one learning rate in it.
void check_rates(const Checker& check, std::span<const ProdigyOptions> groups) {
  double lr = 0;  // The first that is above zero, of those on the host.
  for (std::size_t g = 0; g < groups.size(); ++g) {
    const double own = groups[g].lr.data == nullptr ? groups[g].lr.value : 0;
    if (own > 0 && lr > 0 && own != lr)
      check.fail({"groups", g, "lr"}, "must be 0 or that of the other groups, got " + to_text(own));
    lr = std::max(lr, own);
  }
}

template <class Rule>
class ProdigyStages final : public ElementwiseStages<Rule> {
 public:
  void clear(std::size_t expected) override {
    Base::clear(expected);
    samples_.clear(expected);
    has_float64_ = false;
  }

  void add_idle() override {
    Base::add_idle();
    samples_.add_empty();
  }

  bool add(const ParameterTensors& param) override {
    Samples::Operands operands = {&param.weight, &param.grad};
    std::int64_t step = 1;
    for (std::size_t k = 0; k < param.slots.size(); ++k) {
      const StateSlot& slot = param.slots[k];
      if (slot.role == Role::master) operands[kMaster] = &param.state[k];
      if (slot.role != Role::statistic) continue;
      operands[MeasureProgress::kS + slot.number] = &param.state[k];
      step = slot.spec.shape_argument;
    }
    std::array<Tensor, kMaster + 1> slices;
    for (int k = 0; step > 1 && k <= kMaster; ++k) {
      if (operands[k] == nullptr) continue;
      check_sliceable(param, *operands[k]);
      operands[k] = &(slices[k] = flat_slice(*operands[k], step));
    }
    samples_.add(operands);
    has_float64_ = has_float64_ || param.weight.dtype == DType::float64;
    return Base::add(param);
  }

  void move_gradient(std::size_t entry, void* data) override {
    Base::move_gradient(entry, data);
    if (this->is_active(entry)) samples_.entries[entry].data[kGrad] = static_cast<char*>(data);
  }

  void plan(Executor& executor, const StepInputs& inputs) override {
    executor.plan_reduce<MeasureProgress>(measure_, sums_, samples_);
    Base::plan(executor, inputs);
    check_rates(inputs.check, this->groups_);
    executor.reserve(is_void_, 1);
  }

  void run(Executor& executor, const double* squares, const Task& /*task*/) override {
    const PrepareStep<Rule>& step = this->prepare_;
    const std::size_t entries = samples_.entries.size();
    this->compute_coefficients(executor, squares);
    executor.reduce(this->template kernel<MeasureProgress>(), measure_, sums_, Scope::model);
    const bool is_narrow = executor.device().is_cuda() && !has_float64_;
    executor.decide(UpdateEstimate{{}, step.groups, is_void_, is_narrow}, sums_.per_entry, entries);
    executor.decide(UseEstimate{{}, step, is_void_}, nullptr, entries);
    this->apply(executor);
  }

 private:
  using Base = ElementwiseStages<Rule>;
  using Samples = TensorList<MeasureProgress::kOperands>;

  static void check_sliceable(const ParameterTensors& param, const Tensor& tensor) {
    const Name name{"params", param.position};
    if (param.placement != nullptr && param.placement->cut_axes != 0)
      param.check.fail(name, "is a shard, so slice_p must be 1");
    if (tensor.size() > 0 && !is_row_major(tensor))
      param.check.fail(name, "and its gradient must be contiguous and row-major, or slice_p be 1");
  }

  Samples samples_;
  Pass<MeasureProgress::kOperands> measure_{};
  Sums sums_{};
  bool* is_void_ = nullptr;
  bool has_float64_ = false;
};

}  // namespace

OPTIMCORE_DEFINE_SCHEMA(Prodigy, ProdigyStages)

}  // namespace optimcore::detail
