#include "optimcore/clipping.h"

#include "bindings/python/bind.h"
#include "bindings/python/operands.h"
#include "bindings/python/values.h"
#include "core/layout.h"

namespace optimcore::bindings {
namespace {

constexpr const char* kUseAdapter = "use optimcore.torch, or pass its local tensor";

/// A clip that works in place, or into new arrays.
struct Clip : Operands {
  Clip(const char* operation, py::handle grads, bool in_place)
      : Operands(operation, "grads", grads, in_place ? Use::rescale : Use::read),
        in_place(in_place) {}

  template <class Work>
  py::object run(Work work) {
    std::vector<Result> results;
    std::vector<Tensor> out;
    if (!in_place)
      out = make(results, [](const Tensor& grad) { return detail::dense_like(grad, grad.dtype); });
    call.run([&](const Context& context) { work(in_place ? tensors : out, context); });
    return in_place ? py::none() : deliver(results);
  }

  bool in_place;
};

using Out = std::span<const Tensor>;

py::object by_value(const py::object& grads, const py::object& max_delta, bool in_place) {
  Clip job("clip", grads, in_place);
  const Scalar limit = read_scalar(job.call, max_delta, {"max_delta"});
  return job.run([&](Out out, const Context& context) { clip(job.tensors, out, limit, context); });
}

py::object by_global_norm(const py::object& grads, const py::object& max_norm,
                          const py::object& ord, bool in_place, const py::object& reduce) {
  Clip job("clip_by_global_norm", grads, in_place);
  job.call.reduce_with(reduce);
  job.call.require_whole(kUseAdapter);
  GlobalClipOptions options{read_scalar(job.call, max_norm, {"max_norm"}),
                            read_number(job.call.check(), ord, {"ord"})};
  Result norm;
  if (in_place) options.norm_out = (norm = job.call.empty(job.norm_dtype())).tensor;
  const py::object clipped = job.run([&](Out out, const Context& context) {
    clip_by_global_norm(job.tensors, out, options, context);
  });
  return in_place ? job.call.deliver(norm) : clipped;
}

py::object by_block_rms(const py::object& grads, const py::object& threshold, bool in_place) {
  Clip job("clip_by_block_rms", grads, in_place);
  job.call.require_whole("gather it first");
  const Scalar limit = read_scalar(job.call, threshold, {"threshold"});
  return job.run([&](Out out, const Context& context) {
    clip_by_block_rms(job.tensors, out, limit, context);
  });
}

py::object adaptively(const py::object& grads, const py::object& params, const py::object& clipping,
                      const py::object& eps, const py::object& axis, bool in_place) {
  Clip job("adaptive_grad_clip", grads, in_place);
  const std::vector<Tensor> weights = job.read_beside("params", params, Use::measure);
  job.call.require_whole(kUseAdapter);
  const AdaptiveClipOptions options{read_scalar(job.call, clipping, {"clipping"}),
                                    read_number(job.call.check(), eps, {"eps"}),
                                    read_axes(job.call.check(), axis)};
  return job.run([&](Out out, const Context& context) {
    adaptive_grad_clip(job.tensors, weights, out, options, context);
  });
}

}  // namespace

void bind_clipping(py::module_& module) {
  module.def("clip", &by_value);
  module.def("clip_by_global_norm", &by_global_norm);
  module.def("clip_by_block_rms", &by_block_rms);
  module.def("adaptive_grad_clip", &adaptively);
}

}  // namespace optimcore::bindings
