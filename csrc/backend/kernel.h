// The interface between operations and backends. A kernel is a functor that processes one vector of
// elements, and a backend's driver applies it to a whole list of tensors (multi-tensor apply).
//
//   kOperands                     the N of its TensorEntry<N>
//   idle(entry)                   whether to skip that entry
//   constants<T>(entry)           its per-tensor coefficients, fetched once a chunk
//   operator()(at, constants)     for `map`: the work, through an accessor (load_store.h)
//   operator()(at, constants, s)  for `reduce`: the same, adding lanes to accumulators s[k]
//
// A reducing kernel also has kSums and a Reducer, which turns values into terms and combines them.
//
// A mapping kernel with `kTallies` is also given a tally. If that is on, `tally.add(k, lanes)` adds
// their squares to the chunk's sum `k`. A pass chooses at run time, so no kernel is compiled twice.
//
// A decision is the scalar work between two passes. It runs on the device, so the host never waits
// for a total. It has a Reducer that combines the per-entry totals into one, `report(total)`,
// called once, and `operator()(total, entry)`, called for each entry. If entries have several
// totals (kSums), it has only `report`, which gets an array.
//
// An index loop is scalar work for each index of each entry: `operator()(entry, index)`. It is also
// called beyond an entry's last index, up to the end of that chunk.
#pragma once

#include "backend/dtypes.h"
#include "backend/load_store.h"
#include "backend/reducers.h"

namespace optimcore::detail {

/// The defaults for every kernel.
struct Kernel {
  /// CUDA: vector accesses in flight for each operand and thread. Fewer operands need more.
  static constexpr int kDepth = 4;
  /// CUDA: a bit for each operand to prefetch into L2, because its load follows a branch.
  static constexpr unsigned kPrefetched = 0;
  /// CUDA: a bit for each operand that should leave the cache first, to make room for others.
  static constexpr unsigned kStreamed = 0;
  static constexpr Specialize kSpecialize = Specialize::common;
  static constexpr bool kTallies = false;

  /// CPU: whether subnormal numbers may count as zero, which keeps them from being slow.
  constexpr bool flushes_subnormals() const { return false; }

  OPTIMCORE_DEVICE_INLINE bool idle(std::uint32_t /*entry*/) const { return false; }

  struct Nothing {};
  template <class T>
  OPTIMCORE_DEVICE_INLINE Nothing constants(std::uint32_t /*entry*/) const {
    return {};
  }
};

/// The defaults for every decision.
struct Decision {
  using Reducer = Sum;
  static constexpr int kSums = 1;

  OPTIMCORE_DEVICE_INLINE void report(double /*total*/) const {}
};

}  // namespace optimcore::detail
