// How kernels reach memory, one register at a time.
#pragma once

#include "cpu/narrow.h"
#include "cpu/strided.h"
#include "kernels/keeping.h"
#include "kernels/matrix.h"
#include "kernels/rows.h"

namespace optimcore::detail::cpu::OPTIMCORE_ISA {

// AVX-512 can move just the first bytes of a register, which makes a short tail cheap.
#if defined(__AVX512F__)
inline constexpr bool kHasMasks = true;
#else
inline constexpr bool kHasMasks = false;
#endif

template <class Stored>
OPTIMCORE_KERNEL Stored load_first([[maybe_unused]] const char* from, [[maybe_unused]] int bytes) {
  Stored x{};
#if defined(__AVX512F__)
  const __m512i whole = _mm512_maskz_loadu_epi8(~0ULL >> (64 - bytes), from);
  std::memcpy(&x.v, &whole, sizeof x);
#endif
  return x;
}

template <class Stored>
OPTIMCORE_KERNEL void store_first([[maybe_unused]] char* to, [[maybe_unused]] int bytes,
                                  [[maybe_unused]] Stored x) {
#if defined(__AVX512F__)
  __m512i whole{};
  std::memcpy(&whole, &x.v, sizeof x);
  _mm512_mask_storeu_epi8(to, ~0ULL >> (64 - bytes), whole);
#endif
}

/// Into the L2 cache. The place need not exist.
OPTIMCORE_KERNEL void prefetch(const char* data, std::int64_t offset) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(data) + offset), 0,
                     2);
}

/// A load asks for what is this many elements on, as the hardware stops at the end of each page.
inline constexpr int kAhead = 768;

/// A block of int8 state spans several registers, which wait here until its top is known.
struct PendingBlock {
  Bits levels[kStateBlock / Bits::kCount];
  Bits signs[kStateBlock / Bits::kCount];
  Bits top;
};

/// The lanes from element `index` on. A dense access is a whole register of contiguous operands;
/// any other has `live` elements, padded with zeros, in any layout.
template <class Row, int N, bool kDense>
struct Access {
  using Real = typename Row::Real;
  using V = Lanes<Real>;

  const Item<N>& item;
  const std::int64_t* walks;
  std::int64_t index;
  int live;
  PendingBlock* pending = nullptr;  ///< One for each moment.
  std::int64_t ahead = kAhead;

  OPTIMCORE_KERNEL DType dtype(int k) const { return Row::dtype(k, item.dtype[k]); }
  OPTIMCORE_KERNEL bool has(int k) const { return item.data[k] != nullptr; }

  OPTIMCORE_KERNEL V read(int k) const { return get<V>(k); }
  OPTIMCORE_KERNEL V read_half(int k) const { return from_half(get<Shorts>(k)); }
  OPTIMCORE_KERNEL Bits read_bits(int k) const { return zero_extend(get<Shorts>(k)); }
  OPTIMCORE_KERNEL Bits read_bytes(int k) const { return zero_extend(get<Bytes>(k)); }
  OPTIMCORE_KERNEL void write(int k, V x) const { put(k, x); }
  OPTIMCORE_KERNEL void write_half(int k, V x) const { put(k, to_half(x)); }
  OPTIMCORE_KERNEL void write_bits(int k, Bits x) const { put(k, low_halves(x)); }

  OPTIMCORE_KERNEL V without_padding(V x) const {
    for (int lane = live; !kDense && lane < V::kCount; ++lane) x.v[lane] = 0;
    return x;
  }

  /// Each lane's place in the item, or in the order that `walk` gives, modulo 2^32.
  OPTIMCORE_KERNEL Bits positions(const std::int64_t* walk) const {
    static constexpr std::uint32_t kSteps[] = {0, 1, 2,  3,  4,  5,  6,  7,
                                               8, 9, 10, 11, 12, 13, 14, 15};
    if (walk == nullptr) return Bits::at(kSteps) + static_cast<std::uint32_t>(index);
    std::uint32_t offsets[Bits::kCount];
    list_offsets(offsets, walk, index, Bits::kCount);
    return Bits::at(offsets);
  }

  /// For each lane, the entry of `values` for its block of state (kernels/codes.h).
  OPTIMCORE_KERNEL Bits per_block(const std::uint16_t* values) const {
    return values[static_cast<std::uint64_t>(index) / kStateBlock];
  }

  /// Stores each block's top `level` in `tops`, and writes the bytes `encode(level, sign, top)`.
  template <class Encode>
  OPTIMCORE_KERNEL void write_blocks(int k, std::uint16_t* tops, Bits level, Bits sign,
                                     Encode encode) const {
    PendingBlock& block = pending[k - kMoment];
    const int offset = static_cast<std::uint64_t>(index) % kStateBlock;
    block.levels[offset / V::kCount] = level;
    block.signs[offset / V::kCount] = sign;
    block.top = offset == 0 ? level : larger(block.top, level);
    if (offset + V::kCount < kStateBlock && index + live < item.count) return;
    const std::uint32_t top = tops[static_cast<std::uint64_t>(index) / kStateBlock] =
        largest(block.top);
    for (int at = 0; at <= offset; at += V::kCount) {
      const Access part{item, walks, index - offset + at, at < offset ? V::kCount : live};
      part.put(k, low_bytes(encode(block.levels[at / V::kCount], block.signs[at / V::kCount],
                                   Bits(top))));
    }
  }

  /// For each lane, the value for its column of `matrix`, or else for its row.
  OPTIMCORE_KERNEL V spread(const Real* values, const Matrix& matrix, bool by_column) const {
    Place place = matrix.place_of(index);
    if (kDense && place.column + V::kCount <= matrix.columns) {
      return by_column ? V::at(values + place.column) : V(values[place.row]);
    }
    V x(1);
    for (int lane = 0; lane < live; ++lane, matrix.advance(place)) {
      x.v[lane] = values[by_column ? place.column : place.row];
    }
    return x;
  }

 private:
  template <class Stored>
  OPTIMCORE_KERNEL Stored get(int k) const {
    constexpr int kSize = sizeof(Stored) / V::kCount;
    Stored x{};
    if constexpr (kDense) {
      prefetch(item.data[k], (index + ahead) * kSize);
      std::memcpy(&x.v, item.data[k] + index * kSize, sizeof x);
    } else if (kHasMasks && item.walk == 0) {
      x = load_first<Stored>(item.data[k] + index * kSize, live * kSize);
    } else {
      Stored packed{};
      gather(&packed, {item.data[k], walk_of(item, walks, k), kSize}, index, live);
      x = packed;
    }
    return x;
  }

  template <class Stored>
  OPTIMCORE_KERNEL void put(int k, Stored x) const {
    constexpr int kSize = sizeof(Stored) / V::kCount;
    if constexpr (kDense) {
      std::memcpy(item.data[k] + index * kSize, &x.v, sizeof x);
    } else if (kHasMasks && item.walk == 0) {
      store_first(item.data[k] + index * kSize, live * kSize, x);
    } else {
      const Stored packed = x;
      scatter(&packed, {item.data[k], walk_of(item, walks, k), kSize}, index, live);
    }
  }
};

/// Calls `kernel(access, constants, more...)` for every register of a chunk.
template <class K, int N, class... More>
OPTIMCORE_KERNEL void sweep(const K& kernel, const Pass<N>& pass, Chunk chunk, More&... more) {
  // A local copy, so that the compiler knows that stores do not change the pointers.
  const Item<N> item = pass.items[chunk.item];
  const std::int64_t end = chunk.begin + chunk.count;
  std::int64_t index = chunk.begin;
  PendingBlock blocks[kMaxMoments];
  PendingBlock* pending = K::kRows == Rows::few ? blocks : nullptr;
  if (item.dense) {
    with_row<K::kRows>(item, [&]<class Row>(Row) {
      using At = Access<Row, N, true>;
      const auto constants = kernel.template constants<typename At::Real>(chunk.item);
      for (; index + At::V::kCount <= end; index += At::V::kCount) {
        kernel(At{item, nullptr, index, At::V::kCount, pending}, constants, more...);
      }
    });
  }
  if (index == end) return;
  with_general_row(item, [&]<class Row>(Row) {
    using At = Access<Row, N, false>;
    const auto constants = kernel.template constants<typename At::Real>(chunk.item);
    for (; index < end; index += At::V::kCount) {
      const auto live = static_cast<int>(end - index < At::V::kCount ? end - index : At::V::kCount);
      kernel(At{item, pass.walks, index, live, pending}, constants, more...);
    }
  });
}

}  // namespace optimcore::detail::cpu::OPTIMCORE_ISA
