#include "optimcore/norms.h"

#include "bindings/bind.h"
#include "bindings/call.h"

namespace optimcore::bindings {
namespace {

py::object global_norm(const py::object& root) {
  const Tree tree(root, "global_norm: tree");
  Call call("global_norm", paths_in(&tree));
  std::vector<Tensor> tensors;
  tensors.reserve(tree.leaves().size());
  DType dtype = DType::float32;
  for (std::size_t i = 0; i < tree.leaves().size(); ++i) {
    if (tree.leaves()[i].is_none()) continue;
    call.read(tree.leaves()[i], Use::measure, {"tree", i}, tensors.emplace_back());
    call.check().floating({"tree", i}, tensors.back());
    if (tensors.back().dtype == DType::float64) dtype = DType::float64;
  }
  call.require_whole("pass its local tensor, and combine the ranks' norms");
  const Result norm = call.empty(dtype);
  call.run([&](const Context& context) { optimcore::global_norm(tensors, norm.tensor, context); });
  return call.deliver(norm);
}

}  // namespace

void bind_norms(py::module_& module) { module.def("global_norm", &global_norm); }

}  // namespace optimcore::bindings
