// The arrays of a tree, read for one call, and results in a tree of the same structure.
#pragma once

#include <span>

#include "bindings/python/call.h"
#include "core/layout.h"

namespace optimcore::bindings {

/// A call of the core, which is given the tensors to write.
using Work = std::function<void(std::span<const Tensor> out, const Context&)>;

inline Tensor same_layout(const Tensor& tensor) { return detail::dense_like(tensor, tensor.dtype); }

/// Leaves that are None are left out, and are None in results.
class Operands {
 public:
  Operands(const char* operation, const char* argument, py::handle root, Use use);

  /// The arrays at the same places of another tree.
  std::vector<Tensor> read_beside(const char* argument, py::handle root, Use use);

  /// What norms of these tensors are returned as.
  DType norm_dtype() const;

  /// Has `work` fill a new array for each tensor, laid out as `layout(tensor)` says.
  py::object fill(Tensor (*layout)(const Tensor&), const Work& work);
  py::object deliver(std::span<const Result> results) const;

  Call call;
  std::vector<Tensor> tensors;

 private:
  Tree tree_;
  std::vector<std::size_t> leaves_;  ///< Where each tensor is in the tree.
};

}  // namespace optimcore::bindings
