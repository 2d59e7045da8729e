// The dtype combinations that get loops of their own. A row fixes the dtypes of an item's first
// two operands at compile time; rare combinations share a row that reads them at run time.
#pragma once

#include <type_traits>

#include "kernels/work.h"

namespace optimcore::detail {

template <DType kFirst, DType kSecond = kFirst>
struct Row {
  using Real = std::conditional_t<kFirst == DType::float64, double, float>;

  static OPTIMCORE_KERNEL DType dtype(int operand, DType stored) {
    return operand == 0 ? kFirst : operand == 1 ? kSecond : stored;
  }
};

/// All operands have one dtype.
template <DType kAll>
struct UniformRow : Row<kAll> {
  static constexpr int kBytes = size_of(kAll);

  static OPTIMCORE_KERNEL DType dtype(int /*operand*/, DType /*stored*/) { return kAll; }
};

template <class Use>
OPTIMCORE_KERNEL void with_uniform_row(DType dtype, Use&& use) {
  using enum DType;
  if (dtype == float32) return use(UniformRow<float32>{});
  if (dtype == bfloat16) return use(UniformRow<bfloat16>{});
  if (dtype == float16) return use(UniformRow<float16>{});
  use(UniformRow<float64>{});
}

struct MixedRow {
  using Real = float;
  static constexpr int kBytes = 4;  ///< At most.

  static OPTIMCORE_KERNEL DType dtype(int /*operand*/, DType stored) { return stored; }
};

/// Calls `use(row)` with the row for the precision that `item` is computed in.
template <int N, class Use>
OPTIMCORE_KERNEL void with_general_row(const Item<N>& item, Use&& use) {
  if (item.dtype[0] == DType::float64) return use(Row<DType::float64>{});
  use(MixedRow{});
}

/// Long kernels make do with few rows, or they would take minutes to compile.
enum class Rows : std::uint8_t { all, few };

/// Calls `use(row)` with the most specific row for `item`.
template <Rows kRows, int N, class Use>
OPTIMCORE_KERNEL void with_row(const Item<N>& item, Use&& use) {
  using enum DType;
  const DType first = item.dtype[0];
  const DType second = item.dtype[1];
  if (first == bfloat16 && second == bfloat16) return use(Row<bfloat16>{});
  if constexpr (kRows == Rows::all) {
    if (first == float32 && second == float32) return use(Row<float32>{});
    if (first == float16 && second == float16) return use(Row<float16>{});
    if (first == float32 && second == bfloat16) return use(Row<float32, bfloat16>{});
  }
  with_general_row(item, use);
}

}  // namespace optimcore::detail
