#include "optim/muon/matrices.h"

#include <numeric>

#include "core/check.h"
#include "core/layout.h"
#include "optim/rules/muon.h"

namespace optimcore::detail {

std::string Muon::misfit(const Options& o, const Dims& shape) {
  const auto has_shape = [&] { return "has shape " + to_text(shape); };
  if (std::ssize(shape) < row_axis(o) + 2) {
    return has_shape() + ", which holds no matrix, but use_muon is true. If a wrapper has " +
           "flattened it, use one that keeps shapes. Otherwise put it in a group without use_muon";
  }
  if (shape.size() == 3 && !o.batch_axes) {
    return has_shape() + ", which is ambiguous: set batch_axes to 1 for a stack of matrices, or " +
           "to 0 for a convolution";
  }
  const std::int64_t rows = shape[output_axis(o)];
  const auto& sizes = o.split.sizes;
  const std::int64_t total = std::accumulate(sizes.begin(), sizes.end(), std::int64_t{0});
  if (sizes.empty() ? rows % o.split.equal_parts == 0 : total == rows) return {};
  return "has " + std::to_string(rows) + (o.transposed ? " columns" : " rows") + ", but split " +
         (sizes.empty() ? "asks for " + std::to_string(o.split.equal_parts) + " equal parts"
                        : "adds up to " + std::to_string(total));
}

std::vector<MatrixBox> matrices_in(const Dims& shape, const Muon::Options& options) {
  const auto row_axis = static_cast<int>(Muon::row_axis(options));
  const auto product = [](const std::int64_t* begin, const std::int64_t* end) {
    return std::accumulate(begin, end, std::int64_t{1}, std::multiplies{});
  };
  if (product(shape.begin(), shape.end()) == 0) return {};
  const auto output_axis = Muon::output_axis(options);
  const RowSplit& split = options.split;
  std::vector<std::int64_t> parts(split.sizes.begin(), split.sizes.end());
  if (parts.empty()) parts.assign(split.equal_parts, shape[output_axis] / split.equal_parts);

  MatrixBox box{Box::all_of(shape), row_axis, 0, 0, 0, options.transposed && options.normuon_beta};
  std::fill_n(box.shape.begin(), row_axis, 1);
  std::vector<MatrixBox> boxes;
  for (std::int64_t i = 0; i < product(shape.begin(), shape.begin() + row_axis); ++i) {
    for (std::int64_t axis = row_axis, rest = i; axis-- > 0; rest /= shape[axis])
      box.offset[axis] = rest % shape[axis];
    box.offset[output_axis] = 0;
    for (const std::int64_t length : parts) {
      box.shape[output_axis] = length;
      box.rows = box.shape[row_axis];
      box.columns = product(box.shape.begin() + row_axis + 1, box.shape.end());
      boxes.push_back(box);
      box.offset[output_axis] += length;
      box.first_output += options.transposed ? box.columns : box.rows;
    }
  }
  return boxes;
}

StoredMatrix StoredMatrix::for_source(const Tensor& source, const MatrixBox& box) {
  const AxisOrder order(source);
  if (order.size() > 0 && order[0] == box.row_axis) return {true, box.columns, box.rows};
  return {false, box.rows, box.columns};
}

Tensor StoredMatrix::shaped_like(const Tensor& source, const MatrixBox& box,
                                 const Tensor& stack) const {
  Tensor shaped = view(stack.data, stack.dtype, box.shape, stack.device);
  shaped.strides[box.row_axis] = stack.strides[is_transposed ? 2 : 1];
  std::int64_t stride = stack.strides[is_transposed ? 1 : 2];
  const AxisOrder order(box.keeps_column_order ? layout_of(source.dtype, box.shape) : source);
  for (int k = 0; k < order.size(); ++k) {
    if (order[k] == box.row_axis) continue;
    shaped.strides[order[k]] = stride;
    stride *= box.shape[order[k]];
  }
  return shaped;
}

}  // namespace optimcore::detail
