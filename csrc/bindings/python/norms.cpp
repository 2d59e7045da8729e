#include "optimcore/norms.h"

#include <pybind11/stl.h>

#include "bindings/python/bind.h"
#include "bindings/python/operands.h"
#include "bindings/python/values.h"
#include "core/layout.h"
#include "core/unit_axes.h"

namespace optimcore::bindings {
namespace {

constexpr const char* kCombineRanks =
    "optimcore.torch.clip_grad_norm_(parameters, math.inf) gives the norm of all shards, and clips "
    "nothing";

template <bool kEach>
py::object norms(const py::object& root, const py::object& ord, const py::object& reduce) {
  Operands tree(kEach ? "tensor_norms" : "global_norm", "tree", root, Use::measure);
  Call& call = tree.call;
  call.reduce_with(reduce);
  call.require_whole(kCombineRanks);
  const double order = read_number(call.check(), ord, {"ord"});
  const auto count = static_cast<std::int64_t>(tree.tensors.size());
  const Result out = call.empty(tree.norm_dtype(), kEach ? Dims{count} : Dims{});
  call.run([&](const Context& context) {
    (kEach ? tensor_norms : global_norm)(tree.tensors, out.tensor, order, context);
  });
  return call.deliver(out);
}

py::object unit_norms(const py::object& array, const py::object& axis) {
  Call call("unitwise_norm");
  Tensor x;
  call.read(array, Use::measure, {"x"}, x);
  call.check().floating({"x"}, x);
  call.require_whole(kCombineRanks);
  const UnitAxes axes = read_axes(call.check(), axis);
  const Result out = call.empty(detail::dense_like(x, detail::compute_dtype(x.dtype)));
  call.run([&](const Context& context) { unitwise_norm(x, out.tensor, axes, context); });
  return call.deliver(out);
}

/// Returns `axis` as integers for a call, and the axes that a unit of this shape spans.
py::tuple unit_axes(const std::vector<std::int64_t>& shape, const py::object& axis) {
  Call call("unitwise_norm");
  const UnitAxes axes = read_axes(call.check(), axis);
  const detail::ReducedAxes reduced(call.check(), {"an array"},
                                    detail::layout_of(DType::float32, Dims(shape)), axes);
  std::vector<int> encoded = {static_cast<int>(axes.kind)};
  encoded.insert(encoded.end(), axes.axes.begin(), axes.axes.end());
  std::vector<int> spanned;
  for (int k = 0; k < static_cast<int>(shape.size()); ++k) {
    if (reduced(k)) spanned.push_back(k);
  }
  return py::make_tuple(encoded, spanned);
}

}  // namespace

void bind_norms(py::module_& module) {
  module.def("global_norm", &norms<false>);
  module.def("tensor_norms", &norms<true>);
  module.def("unit_axes", &unit_axes);
  module.def("unitwise_norm", &unit_norms);
}

}  // namespace optimcore::bindings
