// Adafactor's first half: from gradients to row and column statistics, and to each row's factor.
#pragma once

#include "optim/adafactor/statistics_kernels.h"
#include "optim/stages.h"

namespace optimcore::detail {

class FactoredStatistics {
 public:
  // As in `Stages`. `index_strides_at` is for `Stack`.
  void clear(std::size_t expected);
  void add_idle();
  void add(const ParameterTensors& param, std::uint32_t index_strides_at);
  void move_gradient(std::size_t entry, void* data);
  void plan(Executor& executor);
  void run(const Executor& executor,
           const TensorCoefficients<AdafactorFormula>* coefficients) const;

  StackForm form_of(std::size_t entry) const { return stacks_[entry].form; }
  // On the device, once the executor has committed.
  const Stack* stacks() const { return tiles_.stacks; }
  const double* row_factors() const { return row_factors_; }

 private:
  /// A parameter whose matrices are cut across ranks.
  struct Cut {
    static constexpr std::uint64_t kRows = 1, kColumns = 2;

    std::uint32_t entry, position;
    std::size_t row_axis;
    std::uint64_t axes;  ///< Those of the two that are cut.
  };

  template <class Loop>
  void plan_loop(Executor& executor, Pass<kPair>& pass) const;
  void sum_tiles(const Executor& executor) const;
  /// One collective, which adds up `sums_of(stack)` for each stack that is cut along `axis`.
  template <class SumsOf>
  void add_up_shards(const Executor& executor, std::uint64_t axis, SumsOf sums_of) const;

  TensorList<kPair> gradients_;
  std::vector<Stack> stacks_;
  UnitList row_variances_;  ///< Of the tiled stacks.
  std::vector<Cut> cuts_;
  std::int64_t partial_count_ = 0, row_factor_count_ = 0;

  TilePass tiles_{};
  Pass<kPair> add_partials_{}, move_statistics_{}, find_row_factors_{};
  Pass<kPair> filters_of_1_{}, filters_of_3_{};
  UnitPass add_row_variances_{};
  double* row_totals_ = nullptr;
  double* row_factors_ = nullptr;
};

}  // namespace optimcore::detail
