// The parts of the extension module.
#pragma once

#include <pybind11/pybind11.h>

namespace optimcore::bindings {

void bind_optimizer(pybind11::module_& module);
void bind_torch_optimizer(pybind11::module_& module);
void bind_stock_optimizer(pybind11::module_& module);
void bind_backward(pybind11::module_& module);
void bind_placement(pybind11::module_& module);
void bind_rules(pybind11::module_& module);
void bind_schema(pybind11::module_& module);
void bind_xla_handlers(pybind11::module_& module);
void bind_group_norm(pybind11::module_& module);
void bind_grad(pybind11::module_& module);
void bind_orthogonalize(pybind11::module_& module);
void bind_accumulator(pybind11::module_& module);

}  // namespace optimcore::bindings
