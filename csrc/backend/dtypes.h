// The dtype combinations that get specialised loops. `DTypes` fixes the dtypes of an entry's first
// two operands at compile time. Rare combinations share `MixedDTypes`, which reads them at run
// time.
#pragma once

#include <type_traits>

#include "backend/multi_tensor.h"

namespace optimcore::detail {

template <DType kFirst, DType kSecond = kFirst>
struct DTypes {
  using Real = std::conditional_t<kFirst == DType::float64, double, float>;

  static OPTIMCORE_DEVICE_INLINE DType dtype(int operand, DType stored) {
    return operand == 0 ? kFirst : operand == 1 ? kSecond : stored;
  }
};

/// All operands have one dtype.
template <DType kAll>
struct UniformDTypes : DTypes<kAll> {
  static constexpr int kBytes = size_of(kAll);

  static OPTIMCORE_DEVICE_INLINE DType dtype(int /*operand*/, DType /*stored*/) { return kAll; }
};

template <class Use>
OPTIMCORE_DEVICE_INLINE void dispatch_uniform_dtype(DType dtype, Use&& use) {
  using enum DType;
  if (dtype == float32) return use(UniformDTypes<float32>{});
  if (dtype == bfloat16) return use(UniformDTypes<bfloat16>{});
  if (dtype == float16) return use(UniformDTypes<float16>{});
  use(UniformDTypes<float64>{});
}

struct MixedDTypes {
  using Real = float;
  static constexpr int kBytes = 4;  ///< At most.

  static OPTIMCORE_DEVICE_INLINE DType dtype(int /*operand*/, DType stored) { return stored; }
};

/// Calls `use(dtypes)` with the general combination for the precision that `entry` is computed in.
template <int N, class Use>
OPTIMCORE_DEVICE_INLINE void dispatch_precision(const TensorEntry<N>& entry, Use&& use) {
  if (entry.dtype[0] == DType::float64) return use(DTypes<DType::float64>{});
  use(MixedDTypes{});
}

/// Which combinations a kernel is specialised for: all the common ones, or only bfloat16 if it is
/// so long that more would take minutes to compile.
enum class Specialize : std::uint8_t { common, bfloat16 };

/// Calls `use(dtypes)` with the most specific combination for `entry`.
template <Specialize kSpecialize, int N, class Use>
OPTIMCORE_DEVICE_INLINE void dispatch_dtypes(const TensorEntry<N>& entry, Use&& use) {
  using enum DType;
  const DType first = entry.dtype[0];
  const DType second = entry.dtype[1];
  if (first == bfloat16 && second == bfloat16) return use(DTypes<bfloat16>{});
  if constexpr (kSpecialize == Specialize::common) {
    if (first == float32 && second == float32) return use(DTypes<float32>{});
    if (first == float16 && second == float16) return use(DTypes<float16>{});
    if (first == float32 && second == bfloat16) return use(DTypes<float32, bfloat16>{});
  }
  dispatch_precision(entry, use);
}

}  // namespace optimcore::detail
