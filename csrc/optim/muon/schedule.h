// Dividing a step's jobs among ranks, and into batches that fit the scratch memory.
//
// A buffered direction goes to its owner in an all-to-all among the shards, and another brings the
// result back. An all-gather then hands results to the replicas. So a buffer of the first kind has
// an equal part for each shard, and one of the second kind a part for each replica.
#pragma once

#include "optim/muon/jobs.h"

namespace optimcore::detail {

/// A size or an offset for each region of scratch.
struct Regions {
  std::size_t directions = 0;  ///< On their way to their owners.
  std::size_t received = 0;    ///< Those of the jobs that this rank owns.
  std::size_t results = 0;     ///< On their way back from this rank.
  std::size_t gathered = 0;    ///< This rank's part of all results.
  std::size_t iteration = 0;
};

struct ScheduledBatch {
  std::vector<Job> jobs;
  // Bytes, for each replica: of a shard's part in the two all-to-alls, and of the replica's own
  // part in the all-gather.
  std::vector<std::size_t> inbound, outbound, gathered;
};

/// The jobs that the same ranks share. Its batches take turns in one set of regions.
struct Team {
  DType dtype;  ///< Of its products.
  RankGroup shards, replicas;
  /// Otherwise weights take their results straight from the iteration.
  bool has_buffers;
  std::vector<ScheduledBatch> batches = {};
  Regions offsets = {};

  int rank() const { return replicas.rank * shards.size + shards.rank; }
};

struct Schedule {
  std::vector<Iteration> iterations;
  std::vector<Team> teams;
  std::size_t bytes = 0;  ///< Of scratch.
};

/// All ranks that share a parameter come to the same owners and the same batches for it. Unless
/// `replicas_divide` the work, each does all of it.
Schedule make_schedule(std::span<const MuonParameter> params, std::span<const Muon::Options> groups,
                       bool replicas_divide);

/// Whether a schedule for one holds for the other.
bool have_same_schedule(const Muon::Options& a, const Muon::Options& b);

/// The iteration for all matrices that one rank owns in a batch.
struct OwnMatrices {
  NewtonSchulz iteration;
  /// Each job's matrices' numbers in the iteration. There are none for another rank's job.
  std::vector<std::vector<std::size_t>> numbers;

  OwnMatrices(const Schedule& schedule, const Team& team, const ScheduledBatch& batch,
              Scratch& scratch);
};

}  // namespace optimcore::detail
