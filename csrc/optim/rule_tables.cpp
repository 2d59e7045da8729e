#include "optim/rule_tables.h"

namespace optimcore::detail {

ElementIndices list_indices(const Tensor& weight, const Placement* placement,
                            std::vector<std::int64_t>& stride_table) {
  // With elements of one byte, offsets are indices.
  Tensor indices =
      layout_of(DType::int8, placement != nullptr ? placement->whole_shape : weight.shape);
  indices.shape = weight.shape;
  ElementIndices found{};
  for (std::size_t axis = 0; placement != nullptr && axis < weight.shape.size(); ++axis)
    found.first += static_cast<std::uint32_t>(placement->offset[axis] * indices.strides[axis]);
  if (const AxisOrder order(weight); !order.is_contiguous(indices)) {
    found.strides_at = static_cast<std::uint32_t>(stride_table.size());
    order.append_strides(indices, stride_table);
  }
  return found;
}

}  // namespace optimcore::detail
