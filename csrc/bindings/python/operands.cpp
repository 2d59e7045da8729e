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
  const Leaves leaves = tree_.match(root, std::string(call.check().operation()) + ": " + argument);
  std::vector<Tensor> others(tensors.size());
  for (std::size_t i = 0; i < others.size(); ++i) {
    call.read(call.hold(leaves[leaves_[i]]), use, {argument, i}, others[i]);
  }
  return others;
}

DType Operands::norm_dtype() const {
  const auto wide = [](const Tensor& tensor) { return tensor.dtype == DType::float64; };
  return std::ranges::any_of(tensors, wide) ? DType::float64 : DType::float32;
}

std::vector<Tensor> Operands::make(std::vector<Result>& results,
                                   const std::function<Tensor(const Tensor&)>& layout) {
  call.require_whole("pass its local tensor");
  std::vector<Tensor> views;
  views.reserve(tensors.size());
  results.reserve(tensors.size());
  for (const Tensor& tensor : tensors)
    views.push_back(results.emplace_back(call.empty(layout(tensor))).tensor);
  return views;
}

py::object Operands::deliver(std::span<const Result> results) const {
  Leaves leaves(tree_.leaves().size(), py::none());
  for (std::size_t i = 0; i < results.size(); ++i) leaves[leaves_[i]] = call.deliver(results[i]);
  return tree_.rebuild(leaves);
}

}  // namespace optimcore::bindings
