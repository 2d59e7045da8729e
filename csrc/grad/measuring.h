// What the norms and the clips share: measuring in any order, and finding a tensor's units.
#pragma once

#include "core/check.h"
#include "core/executor.h"
#include "grad/unit_kernels.h"
#include "optimcore/norms.h"

namespace optimcore::detail {

/// The passes that measure the first operand of each entry. Plan it, commit, and report once.
class Measurement {
 public:
  Measurement(const Checker& check, Executor& executor, const TensorList<kPair>& work, double ord);

  /// Takes the norm of all entries together, and leaves what clips it to `limit` in `factor`.
  void report(Output out, const Scalar& limit = {}, double* factor = nullptr);
  void report_each(Output out);

 private:
  bool is_relative() const { return ord_ != 1 && ord_ != 2 && ord_ != kInfinity; }
  NormOrder measure(bool together);

  Executor& executor_;
  double ord_;
  Pass<kPair> pass_{};
  Sums sums_{};
  double* peaks_ = nullptr;
};

/// Whether each axis of one tensor lies within its units.
class ReducedAxes {
 public:
  ReducedAxes(const Checker& check, Name name, const Tensor& tensor, const UnitAxes& axes);
  bool operator()(int axis) const;

 private:
  const std::vector<int>* listed_ = nullptr;
  int rank_;
  int begin_ = 0;
  int end_;
};

/// Makes room for a number for each of `units`, in the precisions that the entries need.
void reserve_per_unit(Executor& executor, PerUnit& values, const TensorList<kPair>& work,
                      std::int64_t units);

}  // namespace optimcore::detail
