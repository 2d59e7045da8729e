#include "optimcore/norms.h"

#include "kernels/norms.h"
#include "ops/check.h"
#include "ops/executor.h"
#include "ops/overlap.h"

namespace optimcore {

using namespace detail;

void global_norm(std::span<const Tensor> tensors, const Tensor& out, const Context& context) {
  Checker check("global_norm", context);
  Footprint footprint(check, 1);
  Worklist<1> work(tensors.size());
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    check.floating({"tree", i}, tensors[i]);
    footprint.read({"tree", i}, tensors[i]);
    work.add({&tensors[i]});
  }
  const ReportNorm report{check.output({"out"}, out, {})};
  footprint.write({"out"}, out);
  footprint.check_disjoint();

  Executor executor(check.device(), context);
  Pass<1> pass{};
  Sums squares{};
  executor.plan_reduce<Measure<Squares>>(pass, squares, work);
  executor.commit();
  executor.reduce(Measure<Squares>{}, pass, squares);
  executor.decide(report, squares.per_item, tensors.size());
}

}  // namespace optimcore
