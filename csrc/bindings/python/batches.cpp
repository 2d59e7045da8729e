#include "optimcore/batches.h"

#include "bindings/python/bind.h"
#include "bindings/python/operands.h"
#include "bindings/python/values.h"
#include "core/layout.h"

namespace optimcore::bindings {
namespace {

Tensor sum_layout(const Tensor& grad) {
  return detail::dense_like(detail::one_example(grad), detail::compute_dtype(grad.dtype));
}

std::int64_t* as_count(const Tensor& tensor) { return static_cast<std::int64_t*>(tensor.data); }

py::object example_norms(const py::object& root) {
  Operands grads("per_example_norms", "grads", root, Use::measure);
  grads.call.require_whole("pass its local tensor");
  // The core says what is wrong if there is no batch axis.
  const bool batched = !grads.tensors.empty() && grads.tensors[0].shape.size() > 0;
  const Result out =
      grads.call.empty(grads.norm_dtype(), {batched ? grads.tensors[0].shape[0] : 0});
  grads.call.run(
      [&](const Context& context) { per_example_norms(grads.tensors, out.tensor, context); });
  return grads.call.deliver(out);
}

py::tuple clip_examples(const py::object& root, const py::object& l2_norm_clip) {
  Operands grads("per_example_global_norm_clip", "grads", root, Use::read);
  const Scalar limit = read_scalar(grads.call, l2_norm_clip, {"l2_norm_clip"});
  std::vector<Result> sums;
  const std::vector<Tensor> out = grads.make(sums, sum_layout);
  const Result count = grads.call.empty(DType::int64);
  grads.call.run([&](const Context& context) {
    per_example_global_norm_clip(grads.tensors, out, as_count(count.tensor), limit, context);
  });
  return py::make_tuple(grads.deliver(sums), grads.call.deliver(count));
}

py::tuple clip_layers(const py::object& root, const py::object& limit, const py::object& uniform) {
  Operands grads("per_example_layer_norm_clip", "grads", root, Use::read);
  const LayerClipOptions options{read_scalar(grads.call, limit, {"global_l2_norm_clip"}),
                                 read_flag(grads.call.check(), uniform, {"uniform"})};
  std::vector<Result> sums;
  std::vector<Result> counts;
  const std::vector<Tensor> out = grads.make(sums, sum_layout);
  std::vector<std::int64_t*> addresses;
  for (const Tensor& count :
       grads.make(counts, [](const Tensor&) { return detail::layout_of(DType::int64, {}); })) {
    addresses.push_back(as_count(count));
  }
  grads.call.run([&](const Context& context) {
    per_example_layer_norm_clip(grads.tensors, out, addresses, options, context);
  });
  return py::make_tuple(grads.deliver(sums), grads.deliver(counts));
}

py::object mean_of_examples(const py::object& root) {
  Operands grads("batch_mean", "grads", root, Use::read);
  std::vector<Result> means;
  const std::vector<Tensor> out = grads.make(means, sum_layout);
  grads.call.run([&](const Context& context) { batch_mean(grads.tensors, out, context); });
  return grads.deliver(means);
}

}  // namespace

void bind_batches(py::module_& module) {
  module.def("per_example_norms", &example_norms);
  module.def("per_example_global_norm_clip", &clip_examples);
  module.def("per_example_layer_norm_clip", &clip_layers);
  module.def("batch_mean", &mean_of_examples);
}

}  // namespace optimcore::bindings
