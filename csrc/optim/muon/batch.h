// One batch of Muon's step: its tables, and its passes in order.
#pragma once

#include "optim/muon/schedule.h"
#include "optim/rules/muon.h"

namespace optimcore::detail {

class MuonBatch {
 public:
  /// `scratch` has the schedule's `bytes`. The schedule's parameters must outlive this.
  MuonBatch(const ScheduledBatch& scheduled, std::span<const Iteration> iterations,
            std::span<const Muon::Options> groups, Scratch scratch);

  void follow_scratch(std::ptrdiff_t bytes);
  /// Also takes up the gradients' current addresses.
  void plan(Executor& executor, const Checker& check);
  /// `prepared` has run.
  void run(Executor& executor, const PrepareStep<Muon>& prepared) const;

 private:
  /// The entries of passes over pieces.
  struct Pieces {
    TensorList<kPieceOperands> list;
    std::vector<Piece> pieces;
    /// Each entry's parameter and its gradient's offset there, or null for a part of scratch.
    std::vector<std::pair<const MuonParameter*, std::ptrdiff_t>> sources;
    bool has_compressed_momentum = false, has_compressed_weights = false;

    Pass<kPieceOperands> write{}, apply{};
    const Piece* on_device = nullptr;

    /// Adds the part of `param` that is in `box`.
    void add(const MuonParameter& param, const MatrixBox& box, const Tensor& direction,
             const Tensor& result, double lr_factor);
    /// Adds a matrix whose direction already lies in scratch, as `source`.
    void add_staged(const MuonParameter& param, const Tensor& source, const Tensor& direction);
    void follow_scratch(std::ptrdiff_t bytes);
    void plan(Executor& executor);
    PieceTables tables(const PrepareStep<Muon>& prepared) const;
    void write_directions(const Executor& executor, const PieceTables& tables,
                          const double* normalizers) const;
    void apply_results(const Executor& executor, const PieceTables& tables) const;
  };

  /// NorMuon's entries.
  struct Rows {
    UnitList list;
    std::vector<Piece> pieces;
    std::vector<bool> in_scratch;  ///< Whether each one's statistics are.

    const Piece* on_device = nullptr;
    UnitPass find{};
    Pass<kPair> measure{}, scale{};
    Sums sums{};
    PerUnit factors;
  };

  void add_matrix(const ScheduledMatrix& matrix, std::size_t number, const Staging* staging,
                  const Muon::Options& options);
  void scale_rows(const Executor& executor, PieceTables tables) const;

  DType dtype_;         ///< Of the iteration.
  DType result_dtype_;  ///< What `ApplyResult` reads.
  std::optional<Multiplier> multiplier_;
  NewtonSchulz iteration_;
  Pieces staged_, matrices_;
  Pass<kPieceOperands> measure_{};
  Sums sums_{};
  Rows rows_;

  /// Copies of results: those of staged matrices back to their tensors, with their factors on
  /// `lr`, and any others that do not have `result_dtype_` yet.
  TensorList<kPair> returns_;
  std::vector<double> return_factors_;
  Pass<kPair> return_pass_{};
  const double* return_factors_on_device_ = nullptr;

  std::vector<Transfer> gathers_, scatters_;
};

}  // namespace optimcore::detail
