// What optimcore.torch needs to take gradients during backward, and to keep tensors on the host.
#include <pybind11/stl.h>

#include <deque>

#include "bindings/python/bind.h"
#include "bindings/python/operands.h"
#include "core/aliasing.h"
#include "core/layout.h"
#include "core/pinned.h"
#include "grad/arrivals.h"

namespace optimcore::bindings {
namespace {

/// The members of `detail::Arrivals`.
using GivenArrivals =
    std::tuple<std::size_t, std::vector<std::pair<double, double>>, py::object, py::object, bool>;

/// Without `reduce`, a DTensor counts only with this rank's part.
py::object measure_gradients(const py::list& grads, const py::object& reduce,
                             const std::optional<GivenArrivals>& given) {
  Operands tree("measure_gradients", "grads", grads, Use::measure);
  Call& call = tree.call;
  call.reduce_with(reduce);
  std::vector<detail::Arrival> own;
  std::optional<detail::Arrivals> arrivals;
  if (given) {
    const auto& [first, pairs, sums, history, skip_nonfinite] = *given;
    for (const auto& [order, share] : pairs) own.push_back({order, share});
    arrivals = {first, own, {}, {}, skip_nonfinite};
    call.read(sums, Use::measure, {"sums"}, arrivals->sums);
    if (!history.is_none())
      call.read(history, Use::measure, {"history"}, arrivals->history.emplace());
  }
  const Result out = call.empty(DType::float64, {std::ssize(tree.tensors)});
  call.run([&](const Context& context) {
    detail::measure_gradients(tree.tensors, out.tensor, arrivals, context);
  });
  return call.deliver(out);
}

/// Refuses memory that two of the tensors share, on any devices. `owners` has a list of values for
/// each parameter, and `path_of` names a position in it.
void check_disjoint(const std::string& operation, const py::list& owners,
                    const py::function& path_of) {
  Call call(operation.c_str(), [&](std::size_t i) { return path_of(i).cast<std::string>(); });
  std::deque<Tensor> views;
  detail::AliasCheck aliasing(call.check(), 4 * owners.size());
  for (std::size_t i = 0; i < owners.size(); ++i) {
    for (const py::handle value : owners[i]) {
      const ArrayKind& kind = kind_of(value);
      if (!kind.is_torch) continue;
      try {
        call.read(kind.is_dtensor() ? call.hold(kind.local_tensor.of(value)) : value, Use::measure,
                  {"params", i}, views.emplace_back());
      } catch (const TypeError&) {
        continue;  // No step can write to it.
      }
      aliasing.write({"params", i}, views.back());
    }
  }
  aliasing.check_disjoint();
}

/// The same dense zeros twice: as the host sees them, and as that GPU does.
std::pair<Buffer, Buffer> pinned_zeros(const std::vector<std::int64_t>& shape,
                                       const std::vector<std::int64_t>& strides,
                                       const std::string& dtype, int gpu) {
  Buffer host{nullptr, detail::layout_of(detail::dtype_named(dtype).value(), Dims(shape))};
  for (std::size_t axis = 0; axis < shape.size(); ++axis)
    host.tensor.strides[axis] = strides.at(axis) * size_of(host.tensor.dtype);
  host.memory = detail::allocate_pinned(detail::bytes_of(host.tensor), Device::cuda(gpu));
  host.tensor.data = host.memory.get();
  Buffer mapped = host;
  mapped.tensor.device = Device::cuda(gpu);
  return {host, mapped};
}

}  // namespace

void bind_backward(py::module_& module) {
  module.def("measure_gradients", &measure_gradients);
  module.def("check_disjoint", &check_disjoint);
  module.def("pinned_zeros", &pinned_zeros, py::call_guard<WithoutGil>());
}

}  // namespace optimcore::bindings
