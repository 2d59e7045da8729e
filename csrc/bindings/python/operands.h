// The arrays of a tree, read for one call, and results in a tree of the same structure.
#pragma once

#include <span>

#include "bindings/python/call.h"

namespace optimcore::bindings {

/// Leaves that are None are left out, and are None in results.
class Operands {
 public:
  Operands(const char* operation, const char* argument, py::handle root, Use use);

  /// The arrays at the same places of another tree.
  std::vector<Tensor> read_beside(const char* argument, py::handle root, Use use);

  /// What norms of these tensors are returned as.
  DType norm_dtype() const;

  /// Makes a new array for each tensor, laid out as `layout(tensor)` says.
  std::vector<Tensor> make(std::vector<Result>& results,
                           const std::function<Tensor(const Tensor&)>& layout);
  py::object deliver(std::span<const Result> results) const;

  Call call;
  std::vector<Tensor> tensors;

 private:
  Tree tree_;
  std::vector<std::size_t> leaves_;  ///< Where each tensor is in the tree.
};

}  // namespace optimcore::bindings
