// A team's tables. launches.cpp runs them.
#include "optim/program/team.h"

#include "optim/program/cuda/shared_memory.h"
#include "optim/program/scalar_kernels.h"

namespace optimcore::detail::program {
namespace {

/// With the products' own scratch, this stays within Muon's 1 GiB.
constexpr std::size_t kMostLargeBytes = std::size_t{384} << 20;
constexpr std::size_t kArrayAlignment = 32;

}  // namespace

void Team::Chunks::add(std::int64_t count) {
  Executor::check_chunk_count(first.back() + count);
  first.push_back(static_cast<std::uint32_t>(first.back() + count));
}

std::size_t Team::large_bytes_for(const Tensor& weight) const {
  return std::ranges::count(program_.arrays, Domain::elements) * weight.size() * size_of(real());
}

bool Team::takes(const Program& program, Arithmetic arithmetic, const Tensor& weight) const {
  return &program == &program_ && arithmetic == arithmetic_ &&
         large_bytes_ + large_bytes_for(weight) <= kMostLargeBytes;
}

void Team::add(const ParameterTensors& param, Member member) {
  const Dims& shape = param.weight.shape;
  const std::size_t rank = shape.size();
  const std::int64_t columns = rank > 0 ? shape[rank - 1] : 1,
                     rows = rank > 1 ? shape[rank - 2] : 1;
  std::int64_t matrices = 1;
  for (std::size_t axis = 0; axis + 2 < rank; ++axis) matrices *= shape[axis];
  const auto add_view = [&](Domain domain, std::int64_t m, std::int64_t r, std::int64_t c) {
    if (domain == Domain::elements || !program_.is_elementwise)
      views_[static_cast<int>(domain)].push_back(View::of(m, r, c, batch()));
  };
  add_view(Domain::elements, matrices, rows, columns);
  add_view(Domain::rows, 1, matrices, rows);
  add_view(Domain::columns, 1, matrices, columns);
  add_view(Domain::matrices, 1, 1, matrices);

  const Placement* placement = param.placement;
  if (placement != nullptr && placement->cut_axes != 0 && !program_.is_elementwise) {
    if (!program_.iterations.empty()) {
      param.check.fail({"params", param.position},
                       "is cut across ranks, but a rule's orthogonalize needs whole tensors. Use "
                       "optimcore.torch.Muon, or do not shard it");
    }
    cuts_.push_back(
        {static_cast<std::uint32_t>(members_.size()), param.position, placement->cut_axes});
  }
  member.has_vector_rows = member.has_vector_rows && columns % kVectorLanes == 0;
  member.first_length = lengths_.size();
  members_.push_back(member);
  if (program_.is_elementwise) return;
  const Dims& whole = placement != nullptr ? placement->whole_shape : shape;
  lengths_.insert(lengths_.end(), whole.begin(), whole.end());
  shapes_.push_back(shape);
  large_bytes_ += large_bytes_for(param.weight);
}

int Team::batches_in_chunk(const Stage& stage) const {
  if (!device_.is_cuda()) return cpu::kChunkSize / batch();
  // Fewer would not pay for starting a chunk, and more would leave small models too few chunks.
  return stage.domain == Domain::elements ? 8 : 1;
}

void Team::plan_stage(const Stage& stage, PlannedStage& planned) const {
  planned.batches_in_chunk = batches_in_chunk(stage);
  planned.code = device_.is_cuda() ? cuda::lowered(stage) : stage.code;
  for (const Instruction i : stage.code) {
    if (is_reduction(i.op)) planned.reductions.list[planned.reductions.count++] = i;
  }
  for (const View& view : views(stage.domain)) {
    const std::int64_t chunk_size = std::int64_t{batch()} * planned.batches_in_chunk;
    planned.pass.add(stage.is_tiled ? view.tile_count() : ceil_div(view.size(), chunk_size));
    planned.pass.elements += view.size();
    for (int loop = 0; loop < 2 && stage.is_tiled; ++loop) {
      std::int64_t most = 0;
      for (int k = 0; k < planned.reductions.count; ++k)
        most =
            std::max(most, CombinePartials::count(view, planned.reductions.list[k].op, loop == 1));
      planned.partials[loop].add(ceil_div(most, kLoopChunk));
    }
  }
}

void Team::place_arrays() {
  // The result of a reduction along an axis starts as several partial ones.
  std::vector<std::optional<std::pair<Domain, Op>>> reduced_from(program_.arrays.size());
  for (const Stage& stage : program_.stages) {
    for (const Instruction i : stage.code) {
      if (is_along_axis(i.op)) reduced_from[i.y] = {stage.domain, i.op};
    }
  }
  for (std::size_t member = 0; member < members_.size(); ++member) {
    for (std::size_t k = kMostStatistics; k < program_.arrays.size(); ++k) {
      const Domain domain = program_.arrays[k];
      const bool is_used = domain != Domain::scalar && !program_.is_elementwise;
      std::int64_t count = is_used ? views(domain)[member].size() : 0;
      if (const auto from = reduced_from[k])
        count *= std::max(views(from->first)[member].parts(is_along_rows(from->second)), 1U);
      std::size_t& taken = domain == Domain::elements ? needs_.large_bytes : needs_.scratch_bytes;
      offsets_.push_back(static_cast<std::int64_t>(taken));
      taken += round_up(count * size_of(real()), kArrayAlignment);
    }
  }
}

const Needs& Team::complete() {
  if (!stages_.empty()) return needs_;
  std::vector<PlannedStage> stages(program_.stages.size());
  for (std::size_t k = 0; k < stages.size(); ++k) {
    const Stage& stage = program_.stages[k];
    if (stage.domain == Domain::scalar || stage.orthogonalizes()) continue;
    plan_stage(stage, stages[k]);
    const std::size_t chunks = stage.has_totals ? stages[k].pass.first.back() : 0;
    needs_.chunk_totals = std::max(needs_.chunk_totals, chunks * stages[k].reductions.count);
  }
  needs_.totals = program_.totals;
  place_arrays();
  stages_ = std::move(stages);
  return needs_;
}

std::size_t Team::schedule_products(const Checker& check, char* large) {
  std::size_t bytes = 0;
  const std::size_t arrays = program_.arrays.size() - kMostStatistics;
  for (std::size_t k = 0; k < stages_.size(); ++k) {
    if (!program_.stages[k].orthogonalizes()) continue;
    const Instruction i = program_.stages[k].code[0];
    std::vector<Tensor> values;
    for (std::size_t member = 0; member < members_.size(); ++member) {
      const Hyperparameters& options = program_.iterations[i.z];
      if (const std::string problem = orthogonalize_misfit(options, shapes_[member]);
          !problem.empty())
        check.fail({"a parameter"}, problem);
      values.push_back(
          view(static_cast<void*>(large + offsets_[member * arrays + i.y - kMostStatistics]),
               real(), shapes_[member], device_));
    }
    stages_[k].products =
        std::make_unique<Orthogonalizer>(values, values, program_.iterations[i.z]);
    bytes = std::max(bytes, stages_[k].products->scratch_bytes());
  }
  return bytes;
}

void Team::plan(Executor& executor, const StepInputs& inputs, char* products_scratch) {
  executor.stage(staged_.members, members_);
  executor.stage(staged_.offsets, offsets_);
  executor.stage(staged_constants_, program_.constants);
  executor.stage(staged_lengths_, lengths_);
  executor.reserve(staged_.scalars, members_.size() * program_.scalars);
  executor.reserve(staged_.narrow_scalars, members_.size() * program_.scalars);
  for (std::size_t k = 0; k < stages_.size(); ++k) {
    const Stage& stage = program_.stages[k];
    PlannedStage& planned = stages_[k];
    if (stage.domain == Domain::scalar) {
      executor.stage(planned.scalar_code, stage.code);
    } else if (stage.orthogonalizes()) {
      planned.products->plan(executor, inputs.check, products_scratch);
    } else {
      executor.stage(staged_views_[static_cast<int>(stage.domain)], views(stage.domain));
      executor.stage(planned.used_scalars, stage.scalars);
      executor.stage(planned.pass.staged, planned.pass.first);
      for (Chunks& loop : planned.partials) executor.stage(loop.staged, loop.first);
    }
    if (!stage.is_final) continue;
    inputs.tracker.follow(planned.tallies, planned.pass.first,
                          [&](std::size_t member) { return members_[member].entry; });
  }
}

}  // namespace optimcore::detail::program
