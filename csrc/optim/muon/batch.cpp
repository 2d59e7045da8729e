#include "optim/muon/batch.h"

#include <numeric>
#include <utility>

namespace optimcore::detail {
namespace {

using Phase = Copies::Phase;
using Route = Pieces::Route;

/// What a matrix and a block of a shard have in common: as a box in the shard, and in the matrix.
std::optional<Shard::Block> overlap(const Box& matrix, Shard::Block block) {
  for (std::size_t axis = 0; axis < matrix.shape.size(); ++axis) {
    const std::int64_t start = block.in_whole.offset[axis];
    const std::int64_t first = std::max(start, matrix.offset[axis]);
    const std::int64_t end =
        std::min(start + block.in_whole.shape[axis], matrix.offset[axis] + matrix.shape[axis]);
    if (end <= first) return std::nullopt;
    block.in_shard.offset[axis] += first - start;
    block.in_whole.offset[axis] = first - matrix.offset[axis];
    block.in_shard.shape[axis] = block.in_whole.shape[axis] = end - first;
  }
  return block;
}

/// The factor on the learning rate, if all its matrices have the same. Applying that only to the
/// weights spares the results a rounding.
std::optional<double> common_lr_factor(const Job& job) {
  const double first = job.matrices[0].lr_factor;
  const auto same = std::ranges::count(job.matrices, first, &JobMatrix::lr_factor);
  return same == std::ssize(job.matrices) ? std::optional(first) : std::nullopt;
}

std::size_t sum_of_first(std::span<const std::size_t> sizes, std::size_t count) {
  return std::reduce(sizes.begin(), sizes.begin() + count);
}

}  // namespace

MuonBatch::MuonBatch(const Schedule& schedule, const Team& team, const ScheduledBatch& batch,
                     std::span<const Muon::Options> groups, char* scratch)
    : schedule_(&schedule), team_(&team), batch_(&batch) {
  const Device device = batch.jobs[0].param->weight().device;
  const auto buffer = [&](std::size_t offset, std::size_t bytes) {
    if (!team.has_buffers) return layout_of(DType::int8, {0}, device);
    return view(scratch + offset, DType::int8, {static_cast<std::int64_t>(bytes)}, device);
  };
  const std::size_t shards = team.shards.size, us = team.replicas.rank;
  directions_ = buffer(team.offsets.directions, shards * batch.inbound[us]);
  received_ = buffer(team.offsets.received, shards * batch.inbound[us]);
  gathered_ = buffer(team.offsets.gathered, sum_of_first(batch.gathered, batch.gathered.size()));
  returned_ =
      buffer(team.offsets.gathered + sum_of_first(batch.gathered, us), shards * batch.outbound[us]);
  results_ = shards > 1 ? buffer(team.offsets.results, returned_.size()) : returned_;

  Scratch for_iteration(device, scratch + team.offsets.iteration);
  OwnMatrices own(schedule, team, batch, for_iteration);
  iteration_ = std::move(own.iteration);
  for (std::size_t j = 0; j < batch.jobs.size(); ++j) {
    const Job& job = batch.jobs[j];
    const Muon::Options& options = groups[job.param->group];
    job.is_buffered ? add_buffered_part(job) : add_single_matrix(job, own.numbers[j], options);
    if (job.is_buffered && job.owner == team.rank())
      add_received(job, own.numbers[j], options, for_iteration);
    if (team.has_buffers && job.param->row_statistics)
      copies_.add(Phase::apply, job, *gathered_parcel(job).statistics, job.own_statistics());
  }
}

Parcel MuonBatch::parcel_at(const Tensor& buffer, std::size_t offset, const Job& job, int shard,
                            DType dtype) const {
  Scratch memory(buffer.device, static_cast<char*>(buffer.data) + offset);
  return job.parcel(shard, dtype, memory);
}

Parcel MuonBatch::gathered_parcel(const Job& job) const {
  const int replica = job.owner / team_->shards.size, shard = job.owner % team_->shards.size;
  const std::size_t part =
      sum_of_first(batch_->gathered, replica) + shard * batch_->outbound[replica];
  return parcel_at(gathered_, part + job.outbound_at, job, team_->shards.rank, job.result_dtype());
}

double MuonBatch::input_scale_of(const JobMatrix& matrix) const {
  return input_scale(schedule_->iterations[matrix.kind.iteration]);
}

void MuonBatch::add_single_matrix(const Job& job, Numbers numbers, const Muon::Options& options) {
  const JobMatrix& matrix = job.matrices[0];
  if (numbers.empty())
    return pieces_.add(job, Route::nowhere, nullptr, gathered_parcel(job).values, matrix.lr_factor);
  const Tensor weight = job.box.in(job.param->weight());
  const Tensor input = matrix.stored.shaped_like(weight, matrix.box, iteration_.input(numbers[0]));
  Tensor result = matrix.stored.shaped_like(weight, matrix.box, iteration_.result(numbers[0]));
  if (job.param->row_statistics)
    add_row_scaling(job, matrix, numbers[0], *job.param->row_statistics, options);
  if (team_->has_buffers) {
    const Parcel out = gathered_parcel(job);
    copies_.add(Phase::hand_back, job, std::exchange(result, out.values), out.values);
    if (out.statistics) copies_.add(Phase::hand_back, job, job.own_statistics(), *out.statistics);
  }
  pieces_.add(job, Route::iteration, &input, result, matrix.lr_factor);
  pieces_.end_matrix(1, input_scale_of(matrix));
}

void MuonBatch::add_buffered_part(const Job& job) {
  const int replica = job.owner / team_->shards.size, shard = job.owner % team_->shards.size;
  std::optional<Parcel> out;
  if (replica == team_->replicas.rank) {
    out = parcel_at(directions_, shard * batch_->inbound[replica] + job.inbound_at, job,
                    team_->shards.rank, job.direction_dtype());
    if (out->statistics) copies_.add(Phase::send, job, job.own_statistics(), *out->statistics);
  }
  const Tensor result = gathered_parcel(job).values;
  if (result.size() == 0) return;
  pieces_.add(job, out ? Route::buffer : Route::nowhere, out ? &out->values : nullptr, result,
              common_lr_factor(job).value_or(1));
}

void MuonBatch::add_received(const Job& job, Numbers numbers, const Muon::Options& options,
                             Scratch& scratch) {
  struct Peer {
    Shard shard;
    Parcel in, out;
  };
  const int us = team_->replicas.rank;
  std::optional<Tensor> statistics;
  if (job.param->row_statistics) statistics = job.whole_statistics(scratch);
  std::vector<Peer> peers;
  for (int k = 0; k < team_->shards.size; ++k) {
    peers.push_back({job.shard(k),
                     parcel_at(received_, k * batch_->inbound[us] + job.inbound_at, job, k,
                               job.direction_dtype()),
                     parcel_at(results_, k * batch_->outbound[us] + job.outbound_at, job, k,
                               job.result_dtype())});
    if (!statistics) continue;
    for (const auto& [in_shard, in_whole] : job.shard(k, true).blocks) {
      const Tensor whole = in_whole.in(*statistics);
      copies_.add(Phase::receive, job, in_shard.in(*peers[k].in.statistics), whole);
      copies_.add(Phase::hand_back, job, whole, in_shard.in(*peers[k].out.statistics));
    }
  }

  const bool has_common_factor = common_lr_factor(job).has_value();
  for (std::size_t m = 0; m < numbers.size(); ++m) {
    const JobMatrix& matrix = job.matrices[m];
    Tensor layout = layout_of(job.dtype, job.whole_shape);
    layout.shape = matrix.box.shape;
    const Tensor input =
        matrix.stored.shaped_like(layout, matrix.box, iteration_.input(numbers[m]));
    const Tensor result =
        matrix.stored.shaped_like(layout, matrix.box, iteration_.result(numbers[m]));
    std::uint32_t fragments = 0;
    for (const Peer& peer : peers) {
      for (const Shard::Block& block : peer.shard.blocks) {
        const std::optional<Shard::Block> common = overlap(matrix.box, block);
        if (!common) continue;
        const auto& [in_shard, in_matrix] = *common;
        pieces_.add_fragment(job, in_shard.in(peer.in.values), in_matrix.in(input));
        copies_.add(Phase::hand_back, job, in_matrix.in(result), in_shard.in(peer.out.values),
                    has_common_factor ? 1 : matrix.lr_factor);
        ++fragments;
      }
    }
    pieces_.end_matrix(fragments, input_scale_of(matrix));
    if (statistics) add_row_scaling(job, matrix, numbers[m], *statistics, options);
  }
}

void MuonBatch::add_row_scaling(const Job& job, const JobMatrix& matrix, std::size_t number,
                                const Tensor& statistics, const Muon::Options& options) {
  rows_.add(job, iteration_.result(number), matrix.stored.is_transposed != options.transposed,
            static_cast<double*>(statistics.data) + matrix.box.first_output);
}

void MuonBatch::follow(const ScratchMove& move) {
  const auto bytes = static_cast<std::ptrdiff_t>(move.to - move.from);
  iteration_.follow_scratch(bytes);
  for (Tensor* buffer : {&directions_, &received_, &results_, &returned_, &gathered_})
    shift(buffer->data, bytes);
  pieces_.follow(move);
  copies_.follow(move);
  rows_.follow(move);
}

void MuonBatch::plan(Executor& executor, const StepInputs& inputs) {
  multiplier_.emplace(inputs.check, executor, team_->dtype);
  pieces_.plan(executor, inputs.tracker);
  copies_.plan(executor);
  rows_.plan(executor);
}

void MuonBatch::send(const Executor& executor, const Prepared& prepared) {
  pieces_.advance(executor, prepared, Route::buffer);
  copies_.run(executor, prepared, Phase::send);
  if (team_->shards.size == 1 || directions_.size() == 0) return;
  pending_ =
      executor.communicator().all_to_all(batch_->jobs[0].param->position, directions_, received_);
}

void MuonBatch::receive(const Executor& executor, const Prepared& prepared) {
  wait(executor);
  copies_.run(executor, prepared, Phase::receive);
  pieces_.advance(executor, prepared, Route::iteration);
}

void MuonBatch::iterate(const Executor& executor, const Prepared& prepared) const {
  // Only the CPU knows by now that a step is skipped. A GPU multiplies what scratch holds.
  if (!executor.is_cuda() && prepared.coefficients[batch_->jobs[0].param->entry].idle) return;
  iteration_.run(executor, *multiplier_);
  rows_.run(executor, prepared);
}

void MuonBatch::hand_back(const Executor& executor, const Prepared& prepared) {
  copies_.run(executor, prepared, Phase::hand_back);
  const std::uint32_t position = batch_->jobs[0].param->position;
  if (team_->shards.size > 1 && results_.size() > 0)
    pending_ = executor.communicator().all_to_all(position, results_, returned_);
  if (team_->replicas.size > 1)
    pending_ = executor.communicator().all_gather(position, gathered_, batch_->gathered);
}

void MuonBatch::apply(const Executor& executor, const Prepared& prepared) {
  // It needs no result. This late, it leaves the memory's bandwidth to the transfer.
  pieces_.advance(executor, prepared, Route::nowhere);
  wait(executor);
  copies_.run(executor, prepared, Phase::apply);
  pieces_.apply_results(executor, prepared);
}

void MuonBatch::wait(const Executor& executor) {
  if (const auto transfer = std::exchange(pending_, std::nullopt))
    executor.communicator().wait(*transfer);
}

}  // namespace optimcore::detail
