#include "optimcore/orthogonalize.h"

#include "bindings/python/bind.h"
#include "bindings/python/operands.h"
#include "bindings/python/values.h"
#include "core/layout.h"

namespace optimcore::bindings {

void bind_orthogonalize(py::module_& module) {
  module.def("orthogonalize", [](py::handle root, py::handle steps, py::handle coefficients,
                                 py::handle eps, py::handle batch_axes) {
    Operands tree("orthogonalize", "tree", root, Use::read);
    const Checker& check = tree.call.check();
    OrthogonalizeOptions options{read_integer(check, steps, {"ns_steps"}),
                                 read_ns_coefficients(check, coefficients, {"ns_coefficients"}),
                                 read_number(check, eps, {"eps"})};
    if (!batch_axes.is_none()) options.batch_axes = read_integer(check, batch_axes, {"batch_axes"});
    tree.call.require_whole("pass its full_tensor(), or use optimcore.torch.Muon");
    std::vector<Result> results;
    const std::vector<Tensor> out =
        tree.make(results, [](const Tensor& x) { return detail::dense_like(x, x.dtype); });
    tree.call.run(
        [&](const Context& context) { orthogonalize(tree.tensors, out, options, context); });
    return tree.deliver(results);
  });
}

}  // namespace optimcore::bindings
