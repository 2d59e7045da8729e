#include "bindings/python/operands.h"

namespace optimcore::bindings {

Operands::Operands(const char* operation, const char* argument, py::handle root, Use use)
    : call(operation, [this](std::size_t index) { return tree_.path(leaves_.at(index)); }),
      tree_(root, std::string(operation) + ": " + argument) {
  const Leaves& leaves = tree_.leaves();
  tensors.reserve(leaves.size());
  leaves_.reserve(leaves.size());
  for (std::size_t leaf = 0; leaf < leaves.size(); ++leaf) {
    if (leaves[leaf].is_none()) continue;
    const Name name{argument, leaves_.size()};
    leaves_.push_back(leaf);
    Tensor& tensor = tensors.emplace_back();
    call.read(leaves[leaf], use, name, tensor);
    if (!detail::is_floating(tensor.dtype)) call.check().floating(name, tensor);
  }
}

std::vector<Tensor> Operands::read_beside(const char* argument, py::handle root, Use use) {
  Leaves leaves(tree_.leaves().size(), py::none());
  for (auto& [leaf, array] :
       tree_.match(root, std::string(call.check().operation()) + ": " + argument))
    leaves[leaf] = std::move(array);
  std::vector<Tensor> others(tensors.size());
  for (std::size_t i = 0; i < others.size(); ++i)
    call.read(call.hold(leaves[leaves_[i]]), use, {argument, i}, others[i]);
  return others;
}

DType Operands::norm_dtype() const {
  const auto wide = [](const Tensor& tensor) { return tensor.dtype == DType::float64; };
  return std::ranges::any_of(tensors, wide) ? DType::float64 : DType::float32;
}

py::object Operands::fill(Tensor (*layout)(const Tensor&), const Work& work) {
  call.require_whole("pass its local tensor");
  std::vector<Result> results(tensors.size());
  std::vector<Tensor> out(tensors.size());
  for (std::size_t i = 0; i < out.size(); ++i)
    out[i] = (results[i] = call.empty(layout(tensors[i]))).tensor;
  call.run([&](const Context& context) { work(out, context); });
  return deliver(results);
}

py::object Operands::deliver(std::span<const Result> results) const {
  Leaves leaves(tree_.leaves().size(), py::none());
  for (std::size_t i = 0; i < results.size(); ++i) leaves[leaves_[i]] = call.deliver(results[i]);
  return tree_.rebuild(leaves);
}

}  // namespace optimcore::bindings
