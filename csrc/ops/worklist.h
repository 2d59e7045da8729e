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

  explicit Worklist(std::size_t expected) { items.reserve(expected); }

  /// Adds tensors of one shape. Any but the first may be null.
  void add(const std::array<const Tensor*, N>& operands) {
    const AxisOrder order(*operands[0]);
    Item<N>& item = items.emplace_back();
    item.count = operands[0]->size();
    item.dense = true;
    elements += item.count;
    for (int k = 0; k < N; ++k) {
      if (operands[k] == nullptr) continue;
      const Tensor& tensor = *operands[k];
      item.data[k] = static_cast<char*>(tensor.data);
      item.dtype[k] = tensor.dtype;
      if (tensor.device.is_cuda() && !suits_vectors(tensor)) item.dense = false;
      if (order.is_contiguous(tensor)) continue;
      if (item.walk == 0) {
        item.walk = static_cast<std::uint32_t>(walks.size());
        item.dense = false;
        walks.resize(walks.size() + N);
      }
      walks[item.walk + k] = static_cast<std::int64_t>(walks.size());
      order.append_walk(tensor, walks);
    }
  }

  /// Adds an item with no elements, to keep the others' positions.
  void add_empty() { items.emplace_back(); }

 private:
  static bool suits_vectors(const Tensor& tensor) {
    const int bytes = std::min(16, cuda::kVector * size_of(tensor.dtype));
    return (reinterpret_cast<std::uintptr_t>(tensor.data) & (bytes - 1)) == 0;
  }
};

}  // namespace optimcore::detail
