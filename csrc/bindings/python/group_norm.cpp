#include "optimcore/group_norm.h"

#include "bindings/python/bind.h"
#include "bindings/python/values.h"
#include "core/layout.h"

namespace optimcore::bindings {
namespace {

/// The arguments that both directions take.
struct GroupNormCall : Call {
  GroupNormCall(const char* operation, py::handle input, py::handle num_groups, py::handle weight,
                py::handle bias, py::handle activation, py::handle channel_axis)
      : Call(operation), x(tensor(input, "x")) {
    check().floating({"x"}, x);
    options.num_groups = read_integer(check(), num_groups, {"num_groups"});
    if (!weight.is_none()) options.weight = tensor(weight, "weight");
    if (!bias.is_none()) options.bias = tensor(bias, "bias");
    if (!activation.is_none()) {
      read_choice(check(), activation, {"activation"}, std::array{"silu"});
      options.activation = Activation::silu;
    }
    options.channel_axis = std::clamp<std::int64_t>(
        read_integer(check(), channel_axis, {"channel_axis"}), -1000, 1000);
  }

  Tensor tensor(py::handle array, const char* name, Use use = Use::read) {
    Tensor view;
    read(array, use, {name}, view);
    require_whole("pass its local tensor");
    return view;
  }

  Result empty_like(const Tensor& like) { return empty(detail::dense_like(like, like.dtype)); }

  Tensor x;
  GroupNormOptions options;
};

py::object forward(py::handle x, py::handle num_groups, py::handle weight, py::handle bias,
                   py::handle eps, py::handle activation, py::handle channel_axis, py::handle out,
                   bool return_stats) {
  GroupNormCall call("group_norm", x, num_groups, weight, bias, activation, channel_axis);
  call.options.eps = read_number(call.check(), eps, {"eps"});
  const Result y =
      out.is_none() ? call.empty_like(call.x) : Result{{}, call.tensor(out, "out", Use::write)};
  std::array<Result, 2> results;
  std::optional<GroupStatistics> statistics;
  if (return_stats) {
    // The core says what is wrong if this is no valid shape.
    const std::int64_t groups = call.options.num_groups;
    const bool plausible =
        call.x.shape.size() > 1 && groups > 0 && groups <= std::ranges::max(call.x.shape);
    const Dims shape = plausible ? Dims{call.x.shape[0], groups} : Dims{};
    for (Result& result : results) result = call.empty(detail::compute_dtype(call.x.dtype), shape);
    statistics = {results[0].tensor, results[1].tensor};
  }
  call.run([&](const Context& context) {
    group_norm(call.x, y.tensor, call.options, statistics, context);
  });
  py::object answer = out.is_none() ? call.deliver(y) : py::reinterpret_borrow<py::object>(out);
  if (!return_stats) return answer;
  return py::make_tuple(answer, call.deliver(results[0]), call.deliver(results[1]));
}

py::tuple backward(py::handle dy, py::handle x, py::handle num_groups, py::handle mean,
                   py::handle rstd, py::handle weight, py::handle bias, py::handle activation,
                   py::handle channel_axis, bool wants_dx) {
  GroupNormCall call("group_norm_backward", x, num_groups, weight, bias, activation, channel_axis);
  const Tensor upstream = call.tensor(dy, "dy");
  const GroupStatistics statistics{call.tensor(mean, "mean"), call.tensor(rstd, "rstd")};
  std::array<Result, 3> results;
  GroupNormGradients out;
  if (wants_dx) out.dx = (results[0] = call.empty_like(call.x)).tensor;
  if (call.options.weight)
    out.dweight = (results[1] = call.empty_like(*call.options.weight)).tensor;
  if (call.options.bias) out.dbias = (results[2] = call.empty_like(*call.options.bias)).tensor;
  call.run([&](const Context& context) {
    group_norm_backward(upstream, call.x, statistics, out, call.options, context);
  });
  return call.deliver_all(results);
}

}  // namespace

void bind_group_norm(py::module_& module) {
  module.def("group_norm", &forward);
  module.def("group_norm_backward", &backward);
}

}  // namespace optimcore::bindings
