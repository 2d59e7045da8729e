// Dividing a step's matrices into batches that fit the scratch memory, and among ranks.
//
// Most matrices go straight from their parameter to the products, and back. A parameter is
// *staged* if its matrices cannot be stepped one by one: they are cut across ranks, or they share
// blocks of int8 momentum. Its whole direction is then written to scratch and, if it is a shard,
// gathered on one rank, which is its owner. The result takes the same way back.
#pragma once

#include "distributed/placement.h"
#include "optim/matrix/newton_schulz.h"
#include "optim/muon/kernels.h"
#include "optim/muon/matrices.h"
#include "optim/rules/muon.h"

namespace optimcore::detail {

struct MuonParameter {
  std::uint32_t entry, position, group;
  std::array<std::optional<Tensor>, kStepOperands<Muon>> operands;
  std::optional<Tensor> row_statistics;
  std::optional<Placement> placement;

  const Tensor& weight() const { return *operands[kWeight]; }
  const Dims& whole_shape() const { return placement ? placement->whole_shape : weight().shape; }
};

/// A staged parameter's scratch.
struct Staging {
  /// The direction. `whole` is `local` unless ranks exchange it, and only the owner has memory.
  Tensor local, whole;
  std::optional<Tensor> row_statistics;  ///< Of the whole.
};

struct StagedParameter {
  const MuonParameter* param;
  std::optional<int> owner;  ///< Set if ranks exchange it.

  bool is_ours() const { return !owner || *owner == param->placement->group.rank; }
  Staging take_scratch(const Muon::Options& options, Scratch& scratch) const;
};

struct ScheduledMatrix {
  const MuonParameter* param;
  std::optional<std::size_t> staged;  ///< Its parameter's place among the batch's staged ones.
  MatrixBox box;
  StoredMatrix stored;
  MatrixKind kind;
};

struct ScheduledBatch {
  DType dtype;  ///< Of its products.
  std::vector<StagedParameter> staged = {};
  std::vector<ScheduledMatrix> matrices = {};  ///< Sorted by kind.
  std::size_t bytes = 0;
};

struct Schedule {
  std::vector<Iteration> iterations;
  std::vector<ScheduledBatch> batches;
};

/// All ranks that share a parameter come to the same owner for it, and the same batches.
Schedule make_schedule(std::span<const MuonParameter> params,
                       std::span<const Muon::Options> groups);

/// Whether a schedule for one holds for the other.
bool have_same_schedule(const Muon::Options& a, const Muon::Options& b);

}  // namespace optimcore::detail
