// One batch of Muon's step, in the phases that optim/muon/stages.cpp interleaves.
#pragma once

#include "optim/muon/schedule.h"
#include "optim/muon/tables.h"
#include "optim/stages.h"

namespace optimcore::detail {

class MuonBatch {
 public:
  /// `scratch` has the schedule's `bytes`. The schedule and its parameters must outlive this.
  MuonBatch(const Schedule& schedule, const Team& team, const ScheduledBatch& batch,
            std::span<const Muon::Options> groups, char* scratch);

  void follow(const ScratchMove& move);
  void plan(Executor& executor, const StepInputs& inputs);

  /// Writes buffered directions, and starts them on their way to their owners.
  void send(const Executor& executor, const Prepared& prepared);
  /// Normalises this rank's matrices into the iteration, which frees the buffers of `send`.
  void receive(const Executor& executor, const Prepared& prepared);
  void iterate(const Executor& executor, const Prepared& prepared) const;
  /// Starts the results on their way to all ranks that hold their weights.
  void hand_back(const Executor& executor, const Prepared& prepared);
  void apply(const Executor& executor, const Prepared& prepared);

  /// Has the stream wait for the transfer that this batch started last, if it has not yet.
  void wait(const Executor& executor);

 private:
  using Numbers = std::span<const std::size_t>;

  Parcel parcel_at(const Tensor& buffer, std::size_t offset, const Job& job, int shard,
                   DType dtype) const;
  Parcel gathered_parcel(const Job& job) const;
  void add_single_matrix(const Job& job, Numbers numbers, const Muon::Options& options);
  void add_buffered_part(const Job& job);
  void add_received(const Job& job, Numbers numbers, const Muon::Options& options,
                    Scratch& scratch);
  void add_row_scaling(const Job& job, const JobMatrix& matrix, std::size_t number,
                       const Tensor& statistics, const Muon::Options& options);
  double input_scale_of(const JobMatrix& matrix) const;

  const Schedule* schedule_;
  const Team* team_;
  const ScheduledBatch* batch_;
  /// The buffers, as in `Regions`. `returned_` is this replica's part of `gathered_`.
  Tensor directions_, received_, results_, returned_, gathered_;

  std::optional<Multiplier> multiplier_;
  NewtonSchulz iteration_;
  Pieces pieces_;
  Copies copies_;
  RowScaling rows_;
  std::optional<Transfer> pending_;
};

}  // namespace optimcore::detail
