// Muon's units of work. Each is orthogonalised by one rank, its owner, within one batch.
//
// Most jobs are one matrix, which goes straight from its parameter to the products. A job is
// *buffered* if its matrices cannot be stepped one by one: they are cut across ranks, or they share
// blocks of int8 momentum. Each rank then writes all of its part of the direction into a buffer,
// where the owner finds the fragments of each matrix.
#pragma once

#include "optim/matrix/newton_schulz.h"
#include "optim/muon/matrices.h"
#include "optim/storage.h"

namespace optimcore::detail {

struct MuonParameter {
  std::uint32_t entry, position, group;
  std::array<std::optional<Tensor>, kStepOperands<Muon>> operands;
  std::optional<Tensor> row_statistics;
  std::optional<Placement> placement;

  const Tensor& weight() const { return *operands[kWeight]; }
  const Dims& whole_shape() const { return placement ? placement->whole_shape : weight().shape; }
};

struct JobMatrix {
  MatrixBox box;  ///< Within a buffered job, or else within the parameter.
  StoredMatrix stored;
  MatrixKind kind;
  double lr_factor;
};

/// One rank's part of a job's direction or result, and of NorMuon's statistics, which go with it.
struct Parcel {
  Tensor values;
  std::optional<Tensor> statistics;
};

struct Job {
  const MuonParameter* param;
  DType dtype;  ///< Of its products.
  Box box;      ///< Of this rank's part of the parameter.
  std::vector<JobMatrix> matrices;
  bool is_buffered = false;
  Dims whole_shape = {};          ///< Of a buffered job.
  RankGroup shards = {};          ///< Of one rank, unless its matrices are cut.
  std::uint64_t summed_axes = 0;  ///< Those that the statistics lack.

  // The scratch of the owner's iteration, and the largest parcel of a direction and of a result.
  std::size_t iteration_bytes = 0, inbound_bytes = 0, outbound_bytes = 0;

  // The schedule sets these.
  int owner = 0;  ///< Counted through the shards of one replica after another.
  std::size_t inbound_at = 0, outbound_at = 0;  ///< Within its owner's part of each buffer.

  DType direction_dtype() const { return compute_dtype(param->weight().dtype); }
  DType result_dtype() const { return product_dtype(dtype, param->weight().device); }
  /// In proportion to the time that it adds to its owner's step.
  double cost() const;

  /// What a rank holds of a buffered job, or of its statistics.
  Shard shard(int rank, bool of_statistics = false) const;
  /// Lays out that rank's parcel.
  Parcel parcel(int rank, DType of_values, Scratch& memory) const;
  /// Where this rank keeps its part of the statistics.
  Tensor own_statistics() const;
  /// The owner's copy of all statistics of a buffered job.
  Tensor whole_statistics(Scratch& memory) const;
};

/// `iteration` is the number of the options' iteration in a list of those.
void add_jobs(const MuonParameter& param, const Muon::Options& options, std::size_t iteration,
              std::vector<Job>& jobs);

}  // namespace optimcore::detail
