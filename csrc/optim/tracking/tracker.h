// Each parameter's norms of gradient, update and weight, from the passes that a step takes anyway.
//
// The pass that moves a weight tallies its squares and those of its update, chunk by chunk. The
// tracker gives each such pass room for that, and adds the tallies up afterwards.
#pragma once

#include "core/executor.h"
#include "optim/tracking/kernels.h"

namespace optimcore::detail {

class NormTracker {
 public:
  /// Starts a step's plan. Unless it `is_on`, the passes that it follows take no tallies.
  void begin(bool is_on);
  bool is_on() const { return is_on_; }

  /// A step's entries are listed once for as long as its plan holds. An idle one has no `weight`.
  void forget_weights();
  bool has_weights() const { return !positions_.empty(); }
  void add_weight(std::uint32_t position, const Tensor* weight);

  /// `entry_of(i)` is the step's entry that the pass's entry `i` moves, or a part of which it does.
  template <class EntryOf = std::identity>
  void follow(Tallies& tallies, Executor::FirstChunks first_chunk, EntryOf entry_of = {}) {
    tallies = {};
    if (!is_on_) return;
    passes_.emplace_back(&tallies, chunks_);
    for (std::size_t i = 0; i + 1 < first_chunk.size(); ++i) {
      if (const std::uint32_t count = first_chunk[i + 1] - first_chunk[i]; count > 0)
        runs_.push_back({static_cast<std::uint32_t>(entry_of(i)), count, chunks_ + first_chunk[i]});
    }
    chunks_ += first_chunk.back();
  }

  /// After all passes have been planned. `out` are vectors with an element for each position.
  void plan(Executor& executor, const std::array<Tensor, kTrackedNorms>& out,
            const Scalar& grad_scale);
  /// Copies each entry's sum of squares, before an all-reduce can overwrite it.
  void keep_gradients(const Executor& executor, const double* squares) const;
  /// After all weights have moved.
  void report(const Executor& executor);

 private:
  struct Run {
    std::uint32_t entry, count;
    std::size_t first;
  };

  bool is_on_ = false;
  TensorList<kPair> weights_;
  std::vector<std::uint32_t> positions_;

  std::vector<std::pair<Tallies*, std::size_t>> passes_;  ///< With their first chunks among all.
  std::vector<Run> runs_;
  std::size_t chunks_ = 0;

  TensorList<kPair> tallies_;
  std::vector<std::uint32_t> first_run_, rows_;
  Pass<kPair> add_up_{}, unmoved_{};
  Sums run_sums_{}, unmoved_sums_{};
  double* of_gradients_ = nullptr;
  CollectSquares collect_{};
  ReportTrackedNorms report_{};
};

}  // namespace optimcore::detail
