#include "optim/muon/orthogonalize.h"

#include "bindings/python/bind.h"
#include "bindings/python/hyperparameters.h"
#include "bindings/python/operands.h"

namespace optimcore::bindings {

void bind_orthogonalize(py::module_& module) {
  module.def("orthogonalize", [](py::handle root, const py::dict& options) {
    Operands tree("orthogonalize", "tree", root, Use::read);
    const Hyperparameters group = checked_group(tree.call, detail::schema_named("Muon"), options);
    tree.call.require_whole("pass its full_tensor(), or use optimcore.torch.Muon");
    return tree.fill(same_layout, [&](auto out, const Context& context) {
      detail::orthogonalize(tree.tensors, out, group, context);
    });
  });
}

}  // namespace optimcore::bindings
