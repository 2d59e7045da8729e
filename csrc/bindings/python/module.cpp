#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include "bindings/python/bind.h"
#include "bindings/python/dlpack.h"
#include "optimcore/optimcore.h"

PYBIND11_MODULE(_core, module) {
  namespace py = pybind11;
  using namespace optimcore;

  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(std::move(thrown));
    } catch (const TypeError& error) {
      py::set_error(PyExc_TypeError, error.what());
    }
  });

  // pybind11 loads numpy's API at its first use, and releases the GIL for that. In a daemon thread
  // during exit that would abort, as gil.h explains, so the first use is here.
  py::dtype::of<float>();

  module.attr("version") = OPTIMCORE_VERSION;
  module.attr("cuda_architectures") = OPTIMCORE_CUDA_ARCHITECTURES;
  module.attr("state_block") = kStateBlock;
  module.def("set_num_threads", &set_num_threads);
  module.def("get_num_threads", &get_num_threads);
  module.def("cpu_isa", &cpu_isa);
  module.def("cuda_status", [] {
    const CudaStatus status = cuda_status();
    return std::pair(status.devices, status.problem);
  });
  bindings::bind_buffer(module);
  bindings::bind_placement(module);
  bindings::bind_optimizer(module);
  bindings::bind_torch_optimizer(module);
  bindings::bind_stock_optimizer(module);
  bindings::bind_backward(module);
  bindings::bind_schema(module);
  bindings::bind_rules(module);
#ifdef OPTIMCORE_WITH_XLA
  bindings::bind_xla_handlers(module);
#endif
  bindings::bind_grad(module);
  bindings::bind_group_norm(module);
  bindings::bind_orthogonalize(module);
  bindings::bind_accumulator(module);
}
