// Muon's stages: its coefficients, and then one batch of matrices after another, all in the same
// scratch memory. While a batch iterates, the next is on its way in and the last on its way out.
#include "optim/muon/batch.h"
#include "optim/rule_schema.h"
#include "optim/rules/list.h"

namespace optimcore::detail {
namespace {

void run_team(const Executor& executor, const Prepared& prepared, const Team& team,
              std::span<MuonBatch> batches) try {
  batches[0].send(executor, prepared);
  for (std::size_t b = 0; b < batches.size(); ++b) {
    MuonBatch* next = b + 1 < batches.size() ? &batches[b + 1] : nullptr;
    batches[b].receive(executor, prepared);
    if (next != nullptr) next->send(executor, prepared);
    batches[b].iterate(executor, prepared);
    if (b > 0 && team.has_buffers) batches[b - 1].apply(executor, prepared);
    if (next != nullptr) next->wait(executor);  // Results may leave through the same buffer.
    batches[b].hand_back(executor, prepared);
    if (next == nullptr || !team.has_buffers) batches[b].apply(executor, prepared);
  }
} catch (...) {
  // Scratch is about to be freed, so no transfer may still be using it.
  for (MuonBatch& batch : batches) {
    try {
      batch.wait(executor);
    } catch (...) {  // NOLINT(bugprone-empty-catch): the first error is the cause.
    }
  }
  throw;
}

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
    const bool divides = executor.communicator().can_exchange();
    if (!std::ranges::equal(this->groups_, scheduled_for_, have_same_schedule) ||
        divides != replicas_divide_)
      reschedule(inputs, divides);
    if (schedule_.teams.empty()) return;

    char* scratch = aligned(executor.allocate_large(schedule_.bytes + Scratch::kAlignment));
    const auto address = reinterpret_cast<std::uintptr_t>(scratch);
    if (batches_.empty()) {
      std::vector<MuonBatch> made;
      for (const Team& team : schedule_.teams) {
        for (const ScheduledBatch& batch : team.batches)
          made.emplace_back(schedule_, team, batch, this->groups_, scratch);
      }
      batches_ = std::move(made);
    } else if (address != address_) {
      for (MuonBatch& batch : batches_) batch.follow({address_, address, schedule_.bytes});
    }
    address_ = address;
    for (MuonBatch& batch : batches_) batch.plan(executor, inputs);
  }

  void run(Executor& executor, const double* squares, const Task& /*task*/) override {
    this->compute_coefficients(executor, squares);
    std::span<MuonBatch> rest = batches_;
    for (const Team& team : schedule_.teams) {
      run_team(executor, this->prepare_, team, rest.first(team.batches.size()));
      rest = rest.subspan(team.batches.size());
    }
  }

 private:
  using Base = RuleTables<Rule>;
  static constexpr std::size_t kNone = ~std::size_t{0};

  void reschedule(const StepInputs& inputs, bool replicas_divide) {
    for (const MuonParameter& param : params_)
      inputs.groups[param.group].check_shape(inputs.check, param.position, param.whole_shape());
    batches_.clear();
    schedule_ = make_schedule(params_, this->groups_, replicas_divide);
    scheduled_for_ = this->groups_;
    replicas_divide_ = replicas_divide;
  }

  std::vector<MuonParameter> params_;
  std::vector<std::size_t> param_of_entry_;

  std::vector<Muon::Options> scheduled_for_;
  bool replicas_divide_ = false;
  Schedule schedule_;
  std::vector<MuonBatch> batches_;
  std::uintptr_t address_ = 0;  ///< Of the scratch that `batches_` point into.
};

}  // namespace

OPTIMCORE_DEFINE_SCHEMA(Muon, MuonStages)

}  // namespace optimcore::detail
