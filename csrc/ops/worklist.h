// Turning tensors into the items that backends work on.
#pragma once

#include <algorithm>
#include <vector>

#include "cuda/tuning.h"
#include "kernels/work.h"
#include "ops/layout.h"

namespace optimcore::detail {

template <int N>
struct Worklist {
  std::vector<Item<N>> items;
  std::vector<std::int64_t> walks = {0};  // Offset zero means "contiguous".
  std::int64_t elements = 0;

  using Operands = std::array<const Tensor*, N>;

  explicit Worklist(std::size_t expected = 0) { items.reserve(expected); }

  /// Adds tensors of one shape, in the first one's memory order. Any but the first may be null.
  void add(const Operands& operands) {
    const auto plain = [](const Tensor* tensor) { return !tensor || is_row_major(*tensor); };
    if (!std::ranges::all_of(operands, plain)) return add(operands, AxisOrder(*operands[0]));
    add_contiguous(operands);
  }

  void add(const Operands& operands, const AxisOrder& order) {
    Item<N>& item = add_contiguous(operands);
    for (int k = 0; k < N; ++k) {
      if (operands[k] == nullptr || order.is_contiguous(*operands[k])) continue;
      if (item.walk == 0) {
        item.walk = static_cast<std::uint32_t>(walks.size());
        item.dense = false;
        walks.resize(walks.size() + N);
      }
      walks[item.walk + k] = static_cast<std::int64_t>(walks.size());
      order.append_walk(*operands[k], walks);
    }
  }

  /// Adds an item with no elements, to keep the others' positions.
  void add_empty() { items.emplace_back(); }

 private:
  Item<N>& add_contiguous(const Operands& operands) {
    Item<N>& item = items.emplace_back();
    item.count = operands[0]->size();
    item.dense = true;
    elements += item.count;
    for (int k = 0; k < N; ++k) {
      const Tensor* tensor = operands[k];
      item.dtype[k] = (tensor != nullptr ? tensor : operands[0])->dtype;
      if (tensor == nullptr) continue;
      item.data[k] = static_cast<char*>(tensor->data);
      if (tensor->device.is_cuda() && !suits_vectors(*tensor)) item.dense = false;
    }
    return item;
  }

  static bool suits_vectors(const Tensor& tensor) {
    const int bytes = std::min(16, cuda::kVector * size_of(tensor.dtype));
    return (reinterpret_cast<std::uintptr_t>(tensor.data) & (bytes - 1)) == 0;
  }
};

}  // namespace optimcore::detail
