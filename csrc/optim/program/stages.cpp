// The stages of a rule that is written in Python: it sorts a step's tensors into teams.
#include <list>

#include "optim/matrix/scratch.h"
#include "optim/program/team.h"
#include "optim/program/traced_schema.h"
#include "optim/rule_tables.h"

namespace optimcore::detail::program {
namespace {

bool suits_vectors(const void* data) { return reinterpret_cast<std::uintptr_t>(data) % 16 == 0; }

class ProgramStages final : public RuleTables<Interpreted> {
 public:
  void clear(std::size_t expected) override {
    RuleTables::clear(expected);
    teams_.clear();
    row_major_.clear(0);
  }

  bool add(const ParameterTensors& param) override {
    const bool dense = RuleTables::add(param);
    const auto entry = static_cast<std::uint32_t>(list_.entries.size() - 1);
    const Program& program =
        static_cast<const Variant*>(param.declaration.traced)->program(param.weight.shape.size());
    Member member{
        .entry = entry,
        .index_strides_at = 0,
        .first_length = 0,
        .wide_states = 0,
        .has_vectors = dense && std::ranges::all_of(list_.entries[entry].data, suits_vectors),
        .has_vector_rows = false};
    if (!program.is_elementwise)
      member.index_strides_at = list_indices(param.weight, nullptr, list_.stride_table).strides_at;
    member.has_vector_rows = member.has_vectors && member.index_strides_at == 0;
    for (std::size_t k = 0; k < param.slots.size(); ++k) {
      const StateSlot& slot = param.slots[k];
      if (slot.role != Role::statistic) continue;
      if (slot.layout.dtype == DType::float64) member.wide_states |= 1U << slot.number;
      if (slot.layout.shape.size() > 0 && !suits_vectors(param.state[k].data))
        member.has_vector_rows = false;
    }
    if (std::ranges::any_of(program.stages, &Stage::is_tiled)) list_for_tiles(param, entry);
    team_for(program, param, entry).add(param, member);
    return dense;
  }

  void move_gradient(std::size_t entry, void* data) override {
    RuleTables::move_gradient(entry, data);
    if (entry < row_major_.entries.size())
      row_major_.entries[entry].data[kGrad] = static_cast<char*>(data);
  }

  void plan(Executor& executor, const StepInputs& inputs) override {
    Needs most;
    for (Team& team : teams_) {
      const Needs& own = team.complete();
      for (const auto size :
           {&Needs::scratch_bytes, &Needs::large_bytes, &Needs::totals, &Needs::chunk_totals})
        most.*size = std::max(most.*size, own.*size);
    }
    // The tables with gradients' addresses go first, as only what has changed is uploaded.
    executor.stage(row_major_pass_.entries, row_major_.entries);
    executor.stage(pass_.entries, list_.entries);
    executor.stage(row_major_pass_.stride_table, row_major_.stride_table);
    executor.stage(pass_.stride_table, list_.stride_table);
    pass_.entry_count = list_.entries.size();
    plan_coefficients(executor, inputs);
    executor.reserve(totals_, most.totals * list_.entries.size());
    executor.reserve(of_chunks_, most.chunk_totals);

    const auto allocate = [&](std::size_t bytes) {
      return bytes > 0 ? aligned(executor.allocate_large(bytes + Scratch::kAlignment)) : nullptr;
    };
    scratch_ = allocate(most.scratch_bytes + most.large_bytes);
    large_ = scratch_ + most.scratch_bytes;
    std::size_t products_bytes = 0;
    for (Team& team : teams_)
      products_bytes = std::max(products_bytes, team.schedule_products(inputs.check, large_));
    char* products = allocate(products_bytes);
    for (Team& team : teams_) team.plan(executor, inputs, products);
  }

  void run(Executor& executor, const double* squares, const Task& /*task*/) override {
    compute_coefficients(executor, squares);
    const SharedTables shared{prepare_, pass_,   row_major_pass_, scratch_,
                              large_,   totals_, of_chunks_};
    for (const Team& team : teams_) team.run(executor, shared);
  }

 private:
  void list_for_tiles(const ParameterTensors& param, std::uint32_t entry) {
    while (row_major_.entries.size() < entry) row_major_.add_empty();
    row_major_.add(operands_of(param), AxisOrder(layout_of(DType::int8, param.weight.shape)));
  }

  Team& team_for(const Program& program, const ParameterTensors& param, std::uint32_t entry) {
    const Arithmetic arithmetic = param.weight.dtype == DType::float64 ? Arithmetic::float64
                                  : is_compressed(entry)               ? Arithmetic::compressed
                                                                       : Arithmetic::float32;
    if (compressed_[entry].encodings[0] == Encoding::block_dynamic)
      param.check.fail({"params", param.position}, "cannot be stepped with bitsandbytes' codes");
    for (Team& team : teams_) {
      if (team.takes(program, arithmetic, param.weight)) return team;
    }
    return teams_.emplace_back(program, arithmetic, param.weight.device);
  }

  std::list<Team> teams_;  ///< They must stay in place.
  TensorList<kOperands> row_major_;
  Pass<kOperands> pass_{}, row_major_pass_{};
  char *scratch_ = nullptr, *large_ = nullptr;
  double *totals_ = nullptr, *of_chunks_ = nullptr;
};

}  // namespace

std::unique_ptr<Stages> make_stages() { return std::make_unique<ProgramStages>(); }

}  // namespace optimcore::detail::program
