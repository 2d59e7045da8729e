#include "grad/arrivals.h"

#include "core/check.h"
#include "core/executor.h"
#include "grad/norm_kernels.h"

namespace optimcore::detail {
namespace {

Arrival* checked_table(Checker& check, Name name, const Tensor& table, std::size_t least_rows) {
  const auto rows = std::max(table.size() / 2, static_cast<std::int64_t>(least_rows));
  check.like(name, table, {rows, 2}, DType::float64);
  if (!is_row_major(table)) check.fail(name, "must be contiguous");
  return static_cast<Arrival*>(table.data);
}

}  // namespace

void measure_gradients(std::span<const Tensor> grads, const Tensor& out,
                       const std::optional<Arrivals>& arrivals, const Context& context) {
  Checker check("measure_gradients", context);
  TensorList<kPair> list(grads.size());
  for (std::size_t i = 0; i < grads.size(); ++i) {
    check.floating({"grads", i}, grads[i]);
    list.add({&grads[i]});
  }
  check.like({"out"}, out, {std::ssize(grads)}, DType::float64);

  Executor executor(check.device(), context);
  EstimateNorms estimate{};
  estimate.out = static_cast<double*>(out.data);
  estimate.count = static_cast<std::uint32_t>(grads.size());
  std::vector<Arrival> own;
  if (arrivals) {
    check.length("arrivals", arrivals->own.size(), grads.size());
    const std::size_t end = arrivals->first + grads.size();
    estimate.first = static_cast<std::uint32_t>(arrivals->first);
    estimate.sums = checked_table(check, {"sums"}, arrivals->sums, end);
    if (arrivals->history)
      estimate.history = checked_table(check, {"history"}, *arrivals->history, end);
    estimate.skip_nonfinite = arrivals->skip_nonfinite;
    own.assign(arrivals->own.begin(), arrivals->own.end());
    executor.stage(estimate.own, own);
  }
  Pass<kPair> pass{};
  Sums squares{};
  executor.plan_reduce<Measure<SumSquares>>(pass, squares, list);
  executor.commit();
  executor.reduce(Measure<SumSquares>{}, pass, squares);
  estimate.squares = squares.per_entry;
  executor.decide(estimate, nullptr, grads.size());
}

}  // namespace optimcore::detail
