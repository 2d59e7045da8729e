// The tables of one batch's passes (optim/muon/kernels.h).
#pragma once

#include "optim/muon/jobs.h"
#include "optim/muon/kernels.h"
#include "optim/tracking/tracker.h"

namespace optimcore::detail {

using Prepared = PrepareStep<Muon>;

/// Scratch has moved. Applied to a pointer, this has it follow if it leads there.
struct ScratchMove {
  std::uintptr_t from, to;
  std::size_t bytes;

  template <class T>
  void operator()(T*& pointer) const {
    if (reinterpret_cast<std::uintptr_t>(pointer) - from < bytes) shift(pointer, to - from);
  }
  template <int N>
  void operator()(TensorList<N>& list) const {
    for (TensorEntry<N>& entry : list.entries) std::ranges::for_each(entry.data, *this);
  }
};

/// This rank's parts of the batch's parameters, and the fragments of matrices that it has received.
class Pieces {
 public:
  /// Where a piece's direction goes.
  enum class Route : std::uint8_t {
    buffer,
    iteration,
    nowhere,  ///< Another replica orthogonalises it, so only its momentum moves.
  };

  /// Adds the job's own part. `direction` is null if that goes nowhere.
  void add(const Job& job, Route route, const Tensor* direction, const Tensor& result,
           double lr_factor);
  void add_fragment(const Job& job, const Tensor& received, const Tensor& direction);
  /// The last `count` pieces are one matrix, which is normalised as a whole.
  void end_matrix(std::uint32_t count, double input_scale);

  void follow(const ScratchMove& move) { move(list_); }
  /// Also takes up the gradients' current addresses.
  void plan(Executor& executor, NormTracker& tracker);

  /// Moves momentum, and writes directions. Those for the iteration are normalised.
  void advance(const Executor& executor, const Prepared& prepared, Route route) const;
  void apply_results(const Executor& executor, const Prepared& prepared) const;

 private:
  struct Source {
    Route route;
    const MuonParameter* param;  ///< Null for a fragment.
    std::ptrdiff_t grad_offset;
  };

  TensorList<kPieceOperands> list_;
  std::vector<Piece> pieces_;
  std::vector<Source> sources_;
  bool has_compressed_momentum_ = false, has_compressed_weights_ = false;

  const Piece* on_device_ = nullptr;
  std::array<Pass<kPieceOperands>, 3> advance_{};  ///< By route.
  Pass<kPieceOperands> measure_{}, apply_{};
  Sums sums_{};
  double* normalizers_ = nullptr;
};

/// Copies of results and of NorMuon's statistics, into buffers and out of them.
class Copies {
 public:
  enum class Phase : std::uint8_t { send, receive, hand_back, apply };

  void add(Phase phase, const Job& job, const Tensor& from, const Tensor& to, double factor = 1);
  void follow(const ScratchMove& move) { move(list_); }
  void plan(Executor& executor);
  void run(const Executor& executor, const Prepared& prepared, Phase phase) const;

 private:
  TensorList<kPair> list_;
  std::vector<Piece> pieces_;
  std::vector<Phase> phases_;

  const Piece* on_device_ = nullptr;
  std::array<Pass<kPair>, 4> passes_{};
};

/// NorMuon's passes over the iteration's results.
class RowScaling {
 public:
  void add(const Job& job, const Tensor& result, bool by_column, double* statistics);
  void follow(const ScratchMove& move);
  void plan(Executor& executor);
  void run(const Executor& executor, const Prepared& prepared) const;

 private:
  UnitList list_;
  std::vector<Piece> pieces_;

  const Piece* on_device_ = nullptr;
  UnitPass find_{};
  Pass<kPair> measure_{}, scale_{};
  Sums sums_{};
  PerUnit factors_;
};

}  // namespace optimcore::detail
