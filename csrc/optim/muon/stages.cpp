// Muon's stages: its coefficients, and then one batch of matrices after another, all in the same
// scratch memory.
#include "optim/muon/batch.h"
#include "optim/rule_schema.h"
#include "optim/rules/list.h"

namespace optimcore::detail {
namespace {

template <class Rule>
class MuonStages final : public RuleTables<Rule> {
 public:
  static constexpr bool kNeedsWholeTensors = true;

  void clear(std::size_t expected) override {
    Base::clear(expected);
    params_.clear();
    param_of_entry_.assign(expected, kNone);
    scheduled_for_.clear();
  }

  bool add(const ParameterTensors& given) override {
    const auto entry = static_cast<std::uint32_t>(this->list_.entries.size());
    param_of_entry_[entry] = params_.size();
    MuonParameter& param = params_.emplace_back(
        MuonParameter{entry, given.position, given.group, {given.weight, given.grad}, {}, {}});
    if (given.update != nullptr) param.operands[kUpdate<Rule>] = *given.update;
    if (given.placement != nullptr) param.placement = *given.placement;
    for (std::size_t k = 0; k < given.slots.size(); ++k) {
      const Role role = given.slots[k].role;
      if (role == Role::master) param.operands[kMaster] = given.state[k];
      if (role == Role::average) param.operands[kAverage] = given.state[k];
      if (role == Role::moment) param.operands[kMoment] = given.state[k];
      if (role == Role::statistic) param.row_statistics = given.state[k];
    }
    return Base::add(given);
  }

  /// `PrepareStep` does not read gradients, so its table can stay as it is.
  void move_gradient(std::size_t entry, void* data) override {
    if (param_of_entry_[entry] != kNone)
      params_[param_of_entry_[entry]].operands[kGrad]->data = data;
  }

  void plan(Executor& executor, const StepInputs& inputs) override {
    require_exchange_for_shards(executor, inputs);
    this->plan_coefficients(executor, inputs);
    if (!std::ranges::equal(this->groups_, scheduled_for_, have_same_schedule)) reschedule(inputs);
    if (schedule_.batches.empty()) return;

    char* scratch = executor.allocate_large(bytes_ + Scratch::kAlignment);
    scratch += -reinterpret_cast<std::uintptr_t>(scratch) % Scratch::kAlignment;
    const auto address = reinterpret_cast<std::intptr_t>(scratch);
    if (batches_.empty()) {
      std::vector<MuonBatch> made;
      made.reserve(schedule_.batches.size());
      for (const ScheduledBatch& batch : schedule_.batches)
        made.emplace_back(batch, schedule_.iterations, this->groups_,
                          Scratch(executor.device(), scratch));
      batches_ = std::move(made);
    } else if (address != address_) {
      for (MuonBatch& batch : batches_) batch.follow_scratch(address - address_);
    }
    address_ = address;
    for (MuonBatch& batch : batches_) batch.plan(executor, inputs.check);
  }

  void run(Executor& executor, const double* squares, const Task& /*task*/) override {
    this->compute_coefficients(executor, squares);
    for (const MuonBatch& batch : batches_) batch.run(executor, this->prepare_);
  }

 private:
  using Base = RuleTables<Rule>;
  static constexpr std::size_t kNone = ~std::size_t{0};

  void reschedule(const StepInputs& inputs) {
    for (const MuonParameter& param : params_)
      inputs.groups[param.group].check_shape(inputs.check, param.position, param.whole_shape());
    batches_.clear();
    schedule_ = make_schedule(params_, this->groups_);
    scheduled_for_ = this->groups_;
    bytes_ = 0;
    for (const ScheduledBatch& batch : schedule_.batches) bytes_ = std::max(bytes_, batch.bytes);
  }

  std::vector<MuonParameter> params_;
  std::vector<std::size_t> param_of_entry_;

  std::vector<Muon::Options> scheduled_for_;
  Schedule schedule_;
  std::size_t bytes_ = 0;
  std::vector<MuonBatch> batches_;
  std::intptr_t address_ = 0;  ///< Of the scratch that `batches_` point into.
};

}  // namespace

OPTIMCORE_DEFINE_SCHEMA(Muon, MuonStages)

}  // namespace optimcore::detail
