// What the norms and the clips share: measuring a norm of any order.
#pragma once

#include "core/check.h"
#include "core/executor.h"
#include "core/unit_axes.h"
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

/// Makes room for a number for each of `units`, in the precisions that the entries need.
void reserve_per_unit(Executor& executor, PerUnit& values, const TensorList<kPair>& work,
                      std::int64_t units);

}  // namespace optimcore::detail
