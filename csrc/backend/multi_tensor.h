// The tables of a multi-tensor apply: one entry for each tensor, cut into chunks. A chunk is the
// work of one CUDA block, or the least that a CPU thread takes.
#pragma once

#include <cstdint>

#include "core/macros.h"
#include "optimcore/tensor.h"

namespace optimcore::detail {

/// N tensors of one shape whose elements pair up, numbered in the first one's memory order.
template <int N>
struct TensorEntry {
  std::array<char*, N> data;  ///< Null for an operand that is absent.
  std::int64_t count;
  /// Zero if every operand is contiguous in that order; else where the entry starts in
  /// `stride_table`.
  std::uint32_t strides_at;
  std::array<DType, N> dtype;
  bool dense;  ///< Contiguous, and aligned well enough for the backend's vector accesses.
};

/// The operands of every kernel on plain lists of tensors. The second is often absent.
inline constexpr int kPair = 2;

/// Where a `map` leaves the two tallies of each chunk (backend/kernel.h), or nulls if it takes
/// none.
using Tallies = std::array<double*, 2>;
/// Both tallies of a chunk whose entry was idle.
inline constexpr double kIdleTally = -1;

/// One pass over the entries. Each is cut into chunks of `chunk_size`, and has at least one, unless
/// the pass leaves it out.
template <int N>
struct Pass {
  const TensorEntry<N>* entries;
  /// For each strided entry, N offsets into this array, zero for a contiguous operand. An offset
  /// leads to a rank and then a length and a byte stride for each axis, innermost first.
  const std::int64_t* stride_table;
  const std::uint32_t* first_chunk;  ///< For each entry, and one past the last.
  std::int64_t elements;
  std::uint32_t entry_count;
  std::uint32_t chunk_count;
  std::uint32_t chunk_size;
  Tallies tallies = {};
};

/// The indices in a chunk of an index loop.
inline constexpr int kLoopChunk = 256;

OPTIMCORE_DEVICE_INLINE int at_most(std::int64_t count, int most) {
  return static_cast<int>(count < most ? count : most);
}

/// For `gather_runs`: the next `length` elements have one value in common, and each has its `own`.
template <class T>
struct Run {
  T common;
  const T* own;
  std::int64_t length;
};

/// What a kernel promises about its `Run`s, so that a GPU can load them sooner.
enum class Runs : std::uint8_t {
  any,
  cheap_to_find,  ///< Finding one takes no branch, so each lane may find its own.
  of_vectors,     ///< They are also made of aligned 16 bytes.
};

/// A run of one entry's elements.
struct Chunk {
  std::uint32_t entry;
  int count;
  std::int64_t begin;
};

template <int N>
OPTIMCORE_DEVICE_INLINE std::uint32_t entry_of(const Pass<N>& pass, std::uint32_t chunk) {
  std::uint32_t low = 0;
  for (std::uint32_t span = pass.entry_count; span > 1;) {
    const std::uint32_t half = span / 2;
    if (pass.first_chunk[low + half] <= chunk) low += half;
    span -= half;
  }
  return low;
}

template <int N>
OPTIMCORE_DEVICE_INLINE Chunk chunk_in(const Pass<N>& pass, std::uint32_t entry,
                                       std::uint32_t chunk) {
  const std::int64_t begin = std::int64_t{chunk - pass.first_chunk[entry]} * pass.chunk_size;
  const std::int64_t left = pass.entries[entry].count - begin;
  return {entry, static_cast<int>(left < pass.chunk_size ? left : pass.chunk_size), begin};
}

/// An operand's rank and axes, or null if it is contiguous.
template <int N>
OPTIMCORE_DEVICE_INLINE const std::int64_t* strides_of(const TensorEntry<N>& entry,
                                                       const std::int64_t* stride_table,
                                                       int operand) {
  const std::int64_t start = entry.strides_at != 0 ? stride_table[entry.strides_at + operand] : 0;
  return start != 0 ? stride_table + start : nullptr;
}

/// The distance in bytes from a strided operand's first element to element `index`.
OPTIMCORE_DEVICE_INLINE std::int64_t offset_in(const std::int64_t* strides, std::int64_t index) {
  const std::int64_t* axis = strides + 1;
  std::int64_t offset = 0;
  OPTIMCORE_NO_UNROLL
  for (std::int64_t left = strides[0]; left > 1; --left, axis += 2) {
    offset += index % axis[0] * axis[1];
    index /= axis[0];
  }
  return offset + index * axis[1];
}

/// Where a reducing pass leaves its results, `Kernel::kSums` values at a time.
struct Sums {
  double* per_chunk;
  double* per_entry;
  std::uint32_t* arrivals;  ///< CUDA: how many of each entry's chunks are done. Starts as zeros.
};

}  // namespace optimcore::detail
