// How kernels reach memory, one register at a time.
#pragma once

#include "backend/cpu/conversions.h"
#include "backend/cpu/strided.h"
#include "backend/dtypes.h"
#include "backend/load_store.h"
#include "backend/matrix.h"

namespace optimcore::detail::cpu::OPTIMCORE_ISA {

// AVX-512 can move just the first bytes of a register, which makes a short tail cheap.
#if defined(__AVX512F__)
inline constexpr bool kHasMasks = true;
#else
inline constexpr bool kHasMasks = false;
#endif

template <class Stored>
OPTIMCORE_DEVICE_INLINE Stored load_first([[maybe_unused]] const char* from,
                                          [[maybe_unused]] int bytes) {
  Stored x{};
#if defined(__AVX512F__)
  const __m512i whole = _mm512_maskz_loadu_epi8(~0ULL >> (64 - bytes), from);
  std::memcpy(&x.v, &whole, sizeof x);
#endif
  return x;
}

template <class Stored>
OPTIMCORE_DEVICE_INLINE void store_first([[maybe_unused]] char* to, [[maybe_unused]] int bytes,
                                         [[maybe_unused]] Stored x) {
#if defined(__AVX512F__)
  __m512i whole{};
  std::memcpy(&whole, &x.v, sizeof x);
  _mm512_mask_storeu_epi8(to, ~0ULL >> (64 - bytes), whole);
#endif
}

/// Into the L1 or the L2 cache. The place need not exist.
template <int kLevel = 2>
OPTIMCORE_DEVICE_INLINE void prefetch(const char* data, std::int64_t offset) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(data) + offset), 0,
                     4 - kLevel);
}

/// The software prefetch distance, in elements. The hardware prefetcher stops at each page's end.
inline constexpr int kPrefetchDistance = 768;

/// A block that is being quantised spans several registers, which wait here for its maximum.
struct PendingBlock {
  static constexpr int kCapacity = 256;

  Bits levels[kCapacity / Bits::kCount];
  Bits signs[kCapacity / Bits::kCount];
  Bits top;
};

/// The lanes from element `index` on. A dense access is a whole register of contiguous operands;
/// any other has `live` elements, padded with zeros, in any layout.
template <class DTypes, int N, bool kDense>
struct Access {
  using Real = typename DTypes::Real;
  using V = Lanes<Real>;

  const TensorEntry<N>& entry;
  const std::int64_t* stride_table;
  std::int64_t index;
  int live;
  PendingBlock* pending = nullptr;  ///< One for each operand.
  std::int64_t ahead = kPrefetchDistance;

  OPTIMCORE_DEVICE_INLINE DType dtype(int k) const { return DTypes::dtype(k, entry.dtype[k]); }
  OPTIMCORE_DEVICE_INLINE bool has(int k) const { return entry.data[k] != nullptr; }

  OPTIMCORE_DEVICE_INLINE V read(int k) const { return get<V>(k); }
  OPTIMCORE_DEVICE_INLINE V read_half(int k) const { return from_half(get<Shorts>(k)); }
  OPTIMCORE_DEVICE_INLINE Bits read_bits(int k) const { return zero_extend(get<Shorts>(k)); }
  OPTIMCORE_DEVICE_INLINE Bits read_bytes(int k) const { return zero_extend(get<Bytes>(k)); }
  OPTIMCORE_DEVICE_INLINE Bits look_up_bytes(int k, const std::uint32_t* table) const {
    return look_up(table, read_bytes(k));
  }
  OPTIMCORE_DEVICE_INLINE void write(int k, V x) const { put(k, x); }
  OPTIMCORE_DEVICE_INLINE void write_half(int k, V x) const { put(k, to_half(x)); }
  OPTIMCORE_DEVICE_INLINE void write_bits(int k, Bits x) const { put(k, low_halves(x)); }

  OPTIMCORE_DEVICE_INLINE V without_padding(V x) const {
    for (int lane = live; !kDense && lane < V::kCount; ++lane) x.v[lane] = 0;
    return x;
  }

  /// Each lane's place in the entry, or in the order that `strides` gives, modulo 2^32.
  OPTIMCORE_DEVICE_INLINE Bits positions(const std::int64_t* strides) const {
    static constexpr std::uint32_t kSteps[] = {0, 1, 2,  3,  4,  5,  6,  7,
                                               8, 9, 10, 11, 12, 13, 14, 15};
    if (strides == nullptr) return Bits::at(kSteps) + static_cast<std::uint32_t>(index);
    std::uint32_t offsets[Bits::kCount];
    list_offsets(offsets, strides, index, Bits::kCount);
    return Bits::at(offsets);
  }

  /// For each lane, the entry of `values` for its block of `kBlock` elements.
  template <int kBlock, class Word>
  OPTIMCORE_DEVICE_INLINE Bits per_block(const Word* values) const {
    return values[static_cast<std::uint64_t>(index) / kBlock];
  }

  /// Stores each block's top `level` in `tops`, and writes the bytes `encode(level, sign, top)`.
  template <int kBlock, class Word, class Encode>
  OPTIMCORE_DEVICE_INLINE void write_blocks(int k, Word* tops, Bits level, Bits sign,
                                            Encode encode) const {
    static_assert(kBlock <= PendingBlock::kCapacity);
    PendingBlock& block = pending[k];
    const int offset = static_cast<std::uint64_t>(index) % kBlock;
    block.levels[offset / V::kCount] = level;
    block.signs[offset / V::kCount] = sign;
    block.top = offset == 0 ? level : larger(block.top, level);
    if (offset + V::kCount < kBlock && index + live < entry.count) return;
    const std::uint32_t top = tops[static_cast<std::uint64_t>(index) / kBlock] = largest(block.top);
    for (int at = 0; at <= offset; at += V::kCount) {
      const Access part{entry, stride_table, index - offset + at, at < offset ? V::kCount : live};
      part.put(k, low_bytes(encode(block.levels[at / V::kCount], block.signs[at / V::kCount],
                                   Bits(top))));
    }
  }

  /// For each lane, the value for its column of `matrix`, or else for its row.
  OPTIMCORE_DEVICE_INLINE V spread(const Real* values, const Matrix& matrix, bool by_column) const {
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

  /// Each lane's common value and its own, from the `Run`s that `find(element)` gives.
  template <class Find>
  OPTIMCORE_DEVICE_INLINE std::array<V, 2> gather_runs(const Find& find) const {
    Run<Real> run = find(index);
    if (kDense && run.length >= V::kCount) return {V(run.common), V::at(run.own)};
    Real common[V::kCount], own[V::kCount];
    for (int lane = 0; lane < V::kCount; ++lane, --run.length) {
      if (lane < live && run.length == 0) run = find(index + lane);
      common[lane] = lane < live ? run.common : 1;
      own[lane] = lane < live ? *run.own++ : 1;
    }
    return {V::at(common), V::at(own)};
  }

 private:
  template <class Stored>
  OPTIMCORE_DEVICE_INLINE Stored get(int k) const {
    constexpr int kSize = sizeof(Stored) / V::kCount;
    Stored x{};
    if constexpr (kDense) {
      prefetch(entry.data[k], (index + ahead) * kSize);
      std::memcpy(&x.v, entry.data[k] + index * kSize, sizeof x);
    } else if (kHasMasks && entry.strides_at == 0) {
      x = load_first<Stored>(entry.data[k] + index * kSize, live * kSize);
    } else {
      Stored packed{};
      gather(&packed, {entry.data[k], strides_of(entry, stride_table, k), kSize}, index, live);
      x = packed;
    }
    return x;
  }

  template <class Stored>
  OPTIMCORE_DEVICE_INLINE void put(int k, Stored x) const {
    constexpr int kSize = sizeof(Stored) / V::kCount;
    if constexpr (kDense) {
      std::memcpy(entry.data[k] + index * kSize, &x.v, sizeof x);
    } else if (kHasMasks && entry.strides_at == 0) {
      store_first(entry.data[k] + index * kSize, live * kSize, x);
    } else {
      const Stored packed = x;
      scatter(&packed, {entry.data[k], strides_of(entry, stride_table, k), kSize}, index, live);
    }
  }
};

/// Calls `kernel(access, constants, more...)` for every register of a chunk.
template <class K, int N, class... More>
OPTIMCORE_DEVICE_INLINE void for_each_vector(const K& kernel, const Pass<N>& pass, Chunk chunk,
                                             More&... more) {
  // A local copy, so that the compiler knows that stores do not change the pointers.
  const TensorEntry<N> entry = pass.entries[chunk.entry];
  const std::int64_t end = chunk.begin + chunk.count;
  std::int64_t index = chunk.begin;
  PendingBlock blocks[N];
  PendingBlock* pending = K::kSpecialize == Specialize::bfloat16 ? blocks : nullptr;
  if (entry.dense) {
    dispatch_dtypes<K::kSpecialize>(entry, [&]<class DTypes>(DTypes) {
      using At = Access<DTypes, N, true>;
      const auto constants = kernel.template constants<typename At::Real>(chunk.entry);
      for (; index + At::V::kCount <= end; index += At::V::kCount) {
        kernel(At{entry, nullptr, index, At::V::kCount, pending}, constants, more...);
      }
    });
  }
  if (index == end) return;
  dispatch_precision(entry, [&]<class DTypes>(DTypes) {
    using At = Access<DTypes, N, false>;
    const auto constants = kernel.template constants<typename At::Real>(chunk.entry);
    for (; index < end; index += At::V::kCount) {
      const auto live = static_cast<int>(end - index < At::V::kCount ? end - index : At::V::kCount);
      kernel(At{entry, pass.stride_table, index, live, pending}, constants, more...);
    }
  });
}

}  // namespace optimcore::detail::cpu::OPTIMCORE_ISA
