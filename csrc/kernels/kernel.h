// A kernel says what happens to one group of lanes; a backend's driver carries it over a pass.
//
//   kOperands                     the N of its items
//   idle(item)                    whether to leave that item alone
//   constants<T>(item)            what it needs for that item, fetched once a chunk
//   operator()(at, constants)     for `map`: the work, through an access (storage.h)
//   operator()(at, constants, s)  for `reduce`: the same, adding lanes to accumulators s[k]
//
// A reducing kernel also has kSums and a Reducer, which turns values into terms and combines them.
//
// A decision runs between passes, once all totals are known. It has a Reducer that combines them
// into one, `report(total)`, called once, and `operator()(total, item)`, called for each item.
#pragma once

#include "kernels/reducers.h"
#include "kernels/rows.h"
#include "kernels/storage.h"

namespace optimcore::detail {

/// The defaults for every kernel.
struct Kernel {
  /// CUDA: vector accesses in flight for each operand and thread. Fewer operands need more.
  static constexpr int kDepth = 4;
  /// CUDA: a bit for each operand that is loaded after others, and so is asked for ahead.
  static constexpr unsigned kPrefetched = 0;
  /// CUDA: a bit for each operand that should leave the cache first, to make room for others.
  static constexpr unsigned kStreamed = 0;
  static constexpr Rows kRows = Rows::all;
  /// CPU: whether subnormal numbers may count as zero, which keeps them from being slow.
  static constexpr bool kFlushSubnormals = false;

  OPTIMCORE_KERNEL bool idle(std::uint32_t /*item*/) const { return false; }

  struct Nothing {};
  template <class T>
  OPTIMCORE_KERNEL Nothing constants(std::uint32_t /*item*/) const {
    return {};
  }
};

/// The defaults for every decision.
struct Decision {
  using Reducer = Sum;

  OPTIMCORE_KERNEL void report(double /*total*/) const {}
};

}  // namespace optimcore::detail
