// Building the tables of a multi-tensor apply (backend/multi_tensor.h) from tensors.
#pragma once

#include <algorithm>
#include <vector>

#include "backend/cuda/tuning.h"
#include "backend/multi_tensor.h"
#include "core/layout.h"

namespace optimcore::detail {

template <int N>
struct TensorList {
  std::vector<TensorEntry<N>> entries;
  std::vector<std::int64_t> stride_table = {0};  // Offset zero means "contiguous".
  std::int64_t elements = 0;

  using Operands = std::array<const Tensor*, N>;

  explicit TensorList(std::size_t expected = 0) { entries.reserve(expected); }

  void clear(std::size_t expected) {
    entries.clear();
    entries.reserve(expected);
    stride_table.resize(1);
    elements = 0;
  }

  /// Adds tensors of one shape, in the first one's memory order. Any but the first may be null.
  void add(const Operands& operands) {
    const auto plain = [](const Tensor* tensor) { return !tensor || is_row_major(*tensor); };
    if (!std::ranges::all_of(operands, plain)) return add(operands, AxisOrder(*operands[0]));
    add_contiguous(operands);
  }

  void add(const Operands& operands, const AxisOrder& order) {
    TensorEntry<N>& entry = add_contiguous(operands);
    for (int k = 0; k < N; ++k) {
      if (operands[k] == nullptr || order.is_contiguous(*operands[k])) continue;
      if (entry.strides_at == 0) {
        entry.strides_at = static_cast<std::uint32_t>(stride_table.size());
        entry.dense = false;
        stride_table.resize(stride_table.size() + N);
      }
      stride_table[entry.strides_at + k] = static_cast<std::int64_t>(stride_table.size());
      order.append_strides(*operands[k], stride_table);
    }
  }

  /// Adds an entry with no elements, to keep the others' positions.
  void add_empty() { entries.emplace_back(); }

 private:
  TensorEntry<N>& add_contiguous(const Operands& operands) {
    TensorEntry<N>& entry = entries.emplace_back();
    entry.count = operands[0]->size();
    entry.dense = true;
    elements += entry.count;
    for (int k = 0; k < N; ++k) {
      const Tensor* tensor = operands[k];
      entry.dtype[k] = (tensor != nullptr ? tensor : operands[0])->dtype;
      if (tensor == nullptr) continue;
      entry.data[k] = static_cast<char*>(tensor->data);
      if (tensor->device.is_cuda() && !suits_vectors(*tensor)) entry.dense = false;
    }
    return entry;
  }

  static bool suits_vectors(const Tensor& tensor) {
    const int bytes = std::min(16, cuda::kVector * size_of(tensor.dtype));
    return (reinterpret_cast<std::uintptr_t>(tensor.data) & (bytes - 1)) == 0;
  }
};

}  // namespace optimcore::detail
