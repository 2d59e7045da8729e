#include "core/layout.h"

namespace optimcore {

Tensor view(void* data, DType dtype, const Dims& shape, Device device) {
  Tensor tensor{data, dtype, device, true, shape, shape};
  std::int64_t stride = size_of(dtype);
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    tensor.strides[axis] = stride;
    stride *= shape[axis];
  }
  return tensor;
}

Tensor view(const void* data, DType dtype, const Dims& shape, Device device) {
  Tensor tensor = view(const_cast<void*>(data), dtype, shape, device);
  tensor.writable = false;
  return tensor;
}

namespace detail {

void AxisOrder::append_strides(const Tensor& tensor,
                               std::vector<std::int64_t>& stride_table) const {
  const std::size_t rank = stride_table.size();
  stride_table.push_back(0);
  for (int k = 0; k < size_; ++k) {
    const std::int64_t length = tensor.shape[axes_[k]];
    const std::int64_t stride = tensor.strides[axes_[k]];
    if (k > 0 && stride_table.end()[-2] * stride_table.back() == stride) {
      stride_table.end()[-2] *= length;
    } else {
      stride_table.insert(stride_table.end(), {length, stride});
      ++stride_table[rank];
    }
  }
}

Tensor one_example(const Tensor& batch) {
  Tensor example = batch;
  if (batch.shape.size() == 0) return example;
  example.shape.assign(batch.shape.begin() + 1, batch.shape.size() - 1);
  example.strides.assign(batch.strides.begin() + 1, batch.strides.size() - 1);
  return example;
}

Tensor permuted(const Tensor& tensor, std::span<const std::int64_t> axes) {
  Tensor seen = tensor;
  for (std::size_t k = 0; k < axes.size(); ++k) {
    seen.shape[k] = tensor.shape[axes[k]];
    seen.strides[k] = tensor.strides[axes[k]];
  }
  return seen;
}

Tensor dense_like(const Tensor& like, DType dtype) {
  Tensor tensor = layout_of(dtype, like.shape, like.device);
  const AxisOrder order(like);
  std::int64_t stride = size_of(dtype);
  for (int k = 0; k < order.size(); ++k) {
    tensor.strides[order[k]] = stride;
    stride *= like.shape[order[k]];
  }
  return tensor;
}

}  // namespace detail
}  // namespace optimcore
