// A list of tensors as both backends see it: items, cut into chunks.
#pragma once

#include <cstdint>

#include "optimcore/tensor.h"
#include "rules/rule.h"

namespace optimcore::detail {

/// N tensors of one shape whose elements pair up, numbered in the first one's memory order.
template <int N>
struct Item {
  std::array<char*, N> data;  ///< Null for an operand that is absent.
  std::int64_t count;
  /// Zero if every operand is contiguous in that order; else where the item starts in `walks`.
  std::uint32_t walk;
  std::array<DType, N> dtype;
  bool dense;  ///< Contiguous, and aligned well enough for the backend's vector accesses.
};

/// The operands of every kernel on plain lists of tensors. The second is often absent.
inline constexpr int kPair = 2;

/// One pass over the items. Each is cut into chunks of `chunk_size`, and has at least one, unless
/// the pass is a map that leaves it out.
template <int N>
struct Pass {
  const Item<N>* items;
  /// For each strided item, N offsets into this array, zero for a contiguous operand. An offset
  /// leads to a rank and then a length and a byte stride for each axis, innermost first.
  const std::int64_t* walks;
  const std::uint32_t* first_chunk;  ///< For each item, and one past the last.
  std::int64_t elements;
  std::uint32_t item_count;
  std::uint32_t chunk_count;
  std::uint32_t chunk_size;
};

/// A run of one item's elements.
struct Chunk {
  std::uint32_t item;
  int count;
  std::int64_t begin;
};

template <int N>
OPTIMCORE_KERNEL std::uint32_t item_of(const Pass<N>& pass, std::uint32_t chunk) {
  std::uint32_t low = 0;
  for (std::uint32_t span = pass.item_count; span > 1;) {
    const std::uint32_t half = span / 2;
    if (pass.first_chunk[low + half] <= chunk) low += half;
    span -= half;
  }
  return low;
}

template <int N>
OPTIMCORE_KERNEL Chunk chunk_in(const Pass<N>& pass, std::uint32_t item, std::uint32_t chunk) {
  const std::int64_t begin = std::int64_t{chunk - pass.first_chunk[item]} * pass.chunk_size;
  const std::int64_t left = pass.items[item].count - begin;
  return {item, static_cast<int>(left < pass.chunk_size ? left : pass.chunk_size), begin};
}

/// An operand's rank and axes, or null if it is contiguous.
template <int N>
OPTIMCORE_KERNEL const std::int64_t* walk_of(const Item<N>& item, const std::int64_t* walks,
                                             int operand) {
  const std::int64_t start = item.walk != 0 ? walks[item.walk + operand] : 0;
  return start != 0 ? walks + start : nullptr;
}

/// The distance in bytes from a strided operand's first element to element `index`.
OPTIMCORE_KERNEL std::int64_t offset_in(const std::int64_t* walk, std::int64_t index) {
  const std::int64_t* axis = walk + 1;
  std::int64_t offset = 0;
  OPTIMCORE_NO_UNROLL
  for (std::int64_t left = walk[0]; left > 1; --left, axis += 2) {
    offset += index % axis[0] * axis[1];
    index /= axis[0];
  }
  return offset + index * axis[1];
}

/// Where a reducing pass leaves its results, `Kernel::kSums` values at a time.
struct Sums {
  double* per_chunk;
  double* per_item;
  std::uint32_t* arrivals;  ///< CUDA: how many of each item's chunks are done. Starts as zeros.
};

}  // namespace optimcore::detail
