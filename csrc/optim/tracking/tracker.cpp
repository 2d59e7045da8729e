#include "optim/tracking/tracker.h"

#include <numeric>

namespace optimcore::detail {

void NormTracker::begin(bool is_on) {
  is_on_ = is_on;
  passes_.clear();
  runs_.clear();
  chunks_ = 0;
}

void NormTracker::forget_weights() {
  weights_.clear(0);
  positions_.clear();
}

void NormTracker::add_weight(std::uint32_t position, const Tensor* weight) {
  weight != nullptr ? weights_.add({weight}) : weights_.add_empty();
  positions_.push_back(position);
}

void NormTracker::plan(Executor& executor, const std::array<Tensor, kTrackedNorms>& out,
                       const Scalar& grad_scale) {
  auto* memory =
      reinterpret_cast<double*>(executor.allocate_large((2 * chunks_ + 1) * sizeof(double)));
  for (const auto& [tallies, first] : passes_)
    *tallies = {memory + first, memory + chunks_ + first};

  std::ranges::stable_sort(runs_, {}, &Run::entry);
  tallies_.clear(runs_.size());
  first_run_.assign(positions_.size() + 1, 0);
  for (const auto [entry, count, first] : runs_) {
    const auto at = [&](std::size_t k) { return reinterpret_cast<char*>(memory + k); };
    tallies_.entries.push_back(
        {{at(first), at(chunks_ + first)}, count, 0, {DType::float64, DType::float64}, false});
    ++first_run_[entry + 1];
  }
  std::partial_sum(first_run_.begin(), first_run_.end(), first_run_.begin());
  rows_.assign(out[0].size(), ReportTrackedNorms::kNoRow);
  for (std::uint32_t row = 0; row < positions_.size(); ++row) rows_.at(positions_[row]) = row;

  executor.plan_reduce<AddUpTallies>(add_up_, run_sums_, tallies_);
  executor.plan_reduce<MeasureUnmoved>(unmoved_, unmoved_sums_, weights_, MeasureUnmoved::kChunk);
  executor.stage(collect_.runs.first_run, first_run_);
  executor.stage(report_.rows, rows_);
  executor.reserve(of_gradients_, positions_.size());
  executor.reserve(collect_.table, positions_.size() * kTrackedNorms);
  report_.grad_scale = grad_scale;
  for (int k = 0; k < kTrackedNorms; ++k)
    report_.out[k] = {static_cast<char*>(out[k].data), out[k].strides[0],
                      out[k].dtype == DType::float64};
}

void NormTracker::keep_gradients(const Executor& executor, const double* squares) const {
  if (has_weights()) executor.copy(of_gradients_, squares, positions_.size() * sizeof(double));
}

void NormTracker::report(const Executor& executor) {
  collect_.runs.totals = run_sums_.per_entry;
  collect_.of_gradients = of_gradients_;
  collect_.of_unmoved = unmoved_sums_.per_entry;
  report_.table = collect_.table;
  executor.reduce_locally(AddUpTallies{}, add_up_, run_sums_);
  executor.reduce_locally(MeasureUnmoved{{}, collect_.runs}, unmoved_, unmoved_sums_);
  executor.decide(collect_, nullptr, positions_.size());
  if (has_weights())
    executor.communicator().all_reduce({collect_.table, positions_.size(), kTrackedNorms},
                                       Scope::tensor);
  executor.decide(report_, nullptr, rows_.size());
}

}  // namespace optimcore::detail
