// Turning tensors into matrices of units (backend/matrix.h).
#pragma once

#include "backend/matrix.h"
#include "core/tensor_list.h"

namespace optimcore::detail {

std::int64_t tiles_of(const Matrix& matrix);

struct UnitList {
  TensorList<kPair> work;
  std::vector<Matrix> matrices;
  std::int64_t units = 0;
  std::int64_t partials = 0;

  explicit UnitList(std::size_t expected = 0) : work(expected) { matrices.reserve(expected); }

  /// Adds tensors that are a matrix of this size when they are walked in `order`.
  void add(const TensorList<kPair>::Operands& operands, const AxisOrder& order, Place size,
           bool by_column);

  /// Adds tensors whose units each span the axes that are `reduced`. `order` is rearranged to suit,
  /// which leaves it alone if those axes are all inside or all outside the others.
  template <class Reduced>
  void add(const TensorList<kPair>::Operands& operands, AxisOrder& order, Reduced reduced) {
    const Dims& shape = operands[0]->shape;
    std::int64_t count = 1;
    std::int64_t length = 1;
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
      (reduced(static_cast<int>(axis)) ? length : count) *= shape[axis];
    }
    const bool by_column = order.size() > 0 && !reduced(order[0]);
    order.move_inwards([&](int axis) { return reduced(axis) != by_column; });
    add(operands, order, by_column ? Place{length, count} : Place{count, length}, by_column);
  }
};

}  // namespace optimcore::detail
