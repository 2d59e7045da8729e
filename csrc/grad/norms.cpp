#include "optimcore/norms.h"

#include "core/aliasing.h"
#include "grad/measuring.h"

namespace optimcore {

using namespace detail;

namespace {

template <class Report>
void take_norms(const char* operation, std::span<const Tensor> tensors, const Tensor& out,
                const Dims& shape, double ord, const Context& context, Report report) {
  Checker check(operation, context);
  TensorList<kPair> work(tensors.size());
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    check.floating({"tree", i}, tensors[i]);
    work.add({&tensors[i]});
  }
  const Output output = check.output({"out"}, out, shape);
  AliasCheck aliasing(check, 1);
  aliasing.write({"out"}, out);
  const Interval written = interval_of(out);
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (interval_of(tensors[i]).touches(written)) aliasing.read({"tree", i}, tensors[i]);
  }
  aliasing.check_disjoint();

  Executor executor(check.device(), context);
  Measurement measurement(check, executor, work, ord);
  executor.commit();
  report(measurement, output);
}

}  // namespace

void global_norm(std::span<const Tensor> tensors, const Tensor& out, double ord,
                 const Context& context) {
  take_norms("global_norm", tensors, out, {}, ord, context,
             [](Measurement& measurement, Output output) { measurement.report(output); });
}

void tensor_norms(std::span<const Tensor> tensors, const Tensor& out, double ord,
                  const Context& context) {
  take_norms("tensor_norms", tensors, out, {static_cast<std::int64_t>(tensors.size())}, ord,
             context,
             [](Measurement& measurement, Output output) { measurement.report_each(output); });
}

void unitwise_norm(const Tensor& x, const Tensor& out, const UnitAxes& axes,
                   const Context& context) {
  Checker check("unitwise_norm", context);
  check.no_reduce_hook();
  check.floating({"x"}, x);
  check.like({"out"}, out, x.shape, compute_dtype(x.dtype));
  AliasCheck aliasing(check, 1);
  aliasing.read({"x"}, x);
  aliasing.write({"out"}, out);
  aliasing.check_disjoint();
  AxisOrder order(x);
  UnitList list;
  list.add({&x}, order, ReducedAxes(check, {"x"}, x, axes));
  TensorList<kPair> spreading;
  spreading.add({&out, &out}, order);

  Executor executor(check.device(), context);
  UnitPass measure{};
  Pass<kPair> spread{};
  PerUnit norms;
  executor.plan_units(measure, list, UnitNorms::kSums);
  executor.plan_map<SpreadUnits>(spread, spreading);
  reserve_per_unit(executor, norms, list.work, list.units);
  executor.commit();
  executor.reduce_units(UnitNorms{{}, measure.matrices, norms}, measure);
  executor.map(SpreadUnits{{{}, measure.matrices, norms}}, spread, Order::forwards);
}

}  // namespace optimcore
