// Running a team's stages. team.cpp plans them.
#include "optim/program/scalar_kernels.h"
#include "optim/program/team.h"

namespace optimcore::detail::program {
namespace {

void add_up_chunks_on_cpu(const ChunkTotals& given) {
  const TeamTables& team = given.team;
  for (int k = 0; k < given.reductions.count; ++k) {
    const Instruction i = given.reductions.list[k];
    const double* values =
        given.reductions.of_chunks + std::size_t{given.first_chunk[team.member_count]} * k;
    for (std::uint32_t member = 0; member < team.member_count && !is_along_axis(i.op); ++member) {
      if (team.is_idle(member)) continue;
      double total = is_max(i.op) ? -kInfinity : 0;
      for (auto chunk = given.first_chunk[member]; chunk < given.first_chunk[member + 1]; ++chunk)
        total = is_max(i.op) ? maximum(total, values[chunk]) : total + values[chunk];
      team.totals[std::size_t{i.y} * team.entry_count + team.members[member].entry] = total;
    }
  }
}

/// A bit for each of a weight's axes that a reduction runs along.
std::uint64_t reduced_axes(Op op, Domain domain, std::size_t rank) {
  const std::uint64_t all = (std::uint64_t{1} << rank) - 1;
  const std::uint64_t last = (all + 1) >> 1, second_last = last >> 1;
  const auto axes_of = [&](Domain own) -> std::uint64_t {
    if (own == Domain::scalar) return 0;
    const bool has_last = own == Domain::columns || own == Domain::elements;
    const bool has_second_last = own == Domain::rows || own == Domain::elements;
    return all & ~(has_last ? 0 : last) & ~(has_second_last ? 0 : second_last);
  };
  return axes_of(domain) & ~axes_of(reduced(op, domain));
}

}  // namespace

template <int N>
Pass<N> Team::Chunks::applied_to(Pass<N> pass) const {
  pass.first_chunk = staged;
  pass.elements = elements;
  pass.entry_count = first.size() - 1;
  pass.chunk_count = first.back();
  return pass;
}

TeamTables Team::tables(const SharedTables& shared) const {
  TeamTables team = staged_;
  team.coefficients = shared.prepared.coefficients;
  team.statistics = shared.prepared.statistics;
  team.scratch = shared.scratch;
  team.large = shared.large;
  team.totals = shared.totals;
  team.member_count = members_.size();
  team.entry_count = shared.in_memory_order.entry_count;
  team.array_count = static_cast<int>(program_.arrays.size()) - kMostStatistics;
  team.scalar_count = program_.scalars;
  return team;
}

void Team::run(const Executor& executor, const SharedTables& shared) const {
  for (std::size_t k = 0; k < stages_.size(); ++k) {
    const Stage& stage = program_.stages[k];
    if (stage.domain != Domain::scalar) {
      stage.orthogonalizes() ? stages_[k].products->run(executor) : run_pass(executor, shared, k);
      continue;
    }
    const ComputeScalars compute{{},
                                 tables(shared),
                                 shared.prepared.params,
                                 shared.prepared.groups.options,
                                 staged_constants_,
                                 staged_lengths_,
                                 stages_[k].scalar_code,
                                 static_cast<int>(stage.code.size()),
                                 stage.first_scalar};
    executor.decide(compute, nullptr, members_.size());
  }
}

void Team::run_pass(const Executor& executor, const SharedTables& shared, std::size_t k) const {
  const Stage& stage = program_.stages[k];
  const PlannedStage& planned = stages_[k];
  ProgramPass pass{
      .team = tables(shared),
      .pass = planned.pass.applied_to(stage.is_tiled ? shared.row_major : shared.in_memory_order),
      .views = staged_views_[static_cast<int>(stage.domain)],
      .compressed = shared.prepared.compressed,
      .reductions = planned.reductions,
      .used_scalars = planned.used_scalars,
      .used_scalar_count = static_cast<int>(stage.scalars.size()),
      .arithmetic = arithmetic_,
      .registers = stage.registers,
      .batches_in_chunk = planned.batches_in_chunk,
      .length = static_cast<int>(stage.code.size()),
      .operands_read = stage.operands_read,
      .is_over_elements = stage.domain == Domain::elements,
      .is_tiled = stage.is_tiled,
      .has_arrays = stage.has_arrays,
      .is_final = stage.is_final,
      .code = {}};
  pass.pass.tallies = planned.tallies;
  pass.reductions.of_chunks = shared.of_chunks;
  std::ranges::copy(planned.code, pass.code.begin());
  const std::uint32_t chunks = pass.pass.chunk_count;
  if (chunks > 0 && !executor.on_cuda([&](auto stream) { cuda::interpret(pass, stream); })) {
    const auto loop = cpu::for_current_isa([](auto isa) { return &cpu::interpret<isa()>; });
    cpu::parallel_for(chunks, {executor.threads(), pass.pass.elements, stage.is_final},
                      [&](auto begin, auto end) {
                        const cpu::FloatMode mode(false);
                        loop(pass, begin, end);
                      });
  }
  conclude(executor, pass, k);
}

/// Combines the partial results of a pass's reductions: first this rank's, and then all ranks'.
void Team::conclude(const Executor& executor, const ProgramPass& pass, std::size_t k) const {
  const Stage& stage = program_.stages[k];
  for (int loop = 0; loop < 2 && stage.is_tiled; ++loop) {
    executor.index_loop(CombinePartials{pass.team, pass.views, pass.reductions,
                                        real() == DType::float64, loop == 1},
                        stages_[k].partials[loop].applied_to(Pass<kPair>{}));
  }
  if (stage.has_totals) {
    const ChunkTotals totals{pass.team, pass.pass.first_chunk, pass.reductions};
    if (!executor.on_cuda([&](auto stream) { cuda::add_up_chunks(totals, stream); }))
      add_up_chunks_on_cpu(totals);
  }
  if (!cuts_.empty()) add_up_shards(executor, pass, stage.domain);
}

void Team::add_up_shards(const Executor& executor, const ProgramPass& pass, Domain domain) const {
  const TeamTables& team = pass.team;
  std::vector<PartialSums> sums, maxima;
  for (const Instruction i : std::span(pass.reductions.list).first(pass.reductions.count)) {
    double* totals =
        is_along_axis(i.op) ? nullptr : team.totals + std::size_t{i.y} * team.entry_count;
    if (totals != nullptr && domain == Domain::elements && !is_max(i.op)) {
      executor.communicator().all_reduce({totals, team.entry_count}, Scope::tensor);
      continue;
    }
    for (const auto [member, position, cut_axes] : cuts_) {
      const std::uint64_t axes = cut_axes & reduced_axes(i.op, domain, shapes_[member].size());
      if (axes == 0) continue;
      Tensor values;
      if (totals != nullptr) {
        values = view(totals + members_[member].entry, DType::float64, {1}, device_);
      } else {
        void* data =
            team.scratch + offsets_[std::size_t{member} * team.array_count + i.y - kMostStatistics];
        values = view(data, real(), {views(domain)[member].units(is_along_rows(i.op))}, device_);
      }
      (is_max(i.op) ? maxima : sums).push_back({position, axes, values});
    }
  }
  executor.communicator().add_up(sums);
  executor.communicator().take_maxima(maxima);
}

}  // namespace optimcore::detail::program
