// How kernels reach memory. Accesses are coalesced: adjacent threads touch adjacent elements.
#pragma once

#include "backend/cuda/lanes.cuh"
#include "backend/cuda/prefetch.cuh"
#include "backend/cuda/tuning.h"
#include "backend/dtypes.h"
#include "backend/load_store.h"
#include "backend/matrix.h"

namespace optimcore::detail::cuda {

template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Vector {
  T v[kCount];
};

/// A lane for each 16-bit value in `kDepth` accesses.
template <int kWidth, int kDepth>
OPTIMCORE_DEVICE_INLINE auto unpack_pairs(const Vector<std::uint32_t, kWidth / 2>* pairs) {
  return each_lane<kWidth * kDepth>([&](int i) {
    const std::uint32_t pair = pairs[i / kWidth].v[i % kWidth / 2];
    return i % 2 == 0 ? pair & 0xFFFFU : pair >> 16;
  });
}

/// Out of line: it divides, and only strided views need it.
static __device__ __noinline__ std::int64_t strided_offset(const std::int64_t* strides,
                                                           std::int64_t index) {
  return offset_in(strides, index);
}

/// One thread's elements: access `d` starts at element `first + d * stride`, and
/// exists if `position + d * gap < end`. The first always does.
struct ThreadRange {
  std::int64_t first, stride;
  int position, gap, end;
};

/// One thread's lanes: `kDepth` accesses of `kWidth` elements. Those that do not exist read as
/// zeros. Width 1 serves any layout. `kStreamed` has a bit for each operand that need not be
/// cached.
template <class DTypes, int N, int kAccessWidth, int kAccesses, unsigned kStreamed = 0>
struct Access {
  static constexpr int kWidth = kAccessWidth;
  static constexpr int kDepth = kAccesses;
  static constexpr int kLanes = kWidth * kDepth;
  using Real = typename DTypes::Real;
  using V = Lanes<Real, kLanes>;
  using Bits = Lanes<std::uint32_t, kLanes>;

  const TensorEntry<N>& entry;
  const std::int64_t* stride_table;
  ThreadRange range;

  OPTIMCORE_DEVICE_INLINE DType dtype(int k) const { return DTypes::dtype(k, entry.dtype[k]); }
  OPTIMCORE_DEVICE_INLINE bool has(int k) const {
    if constexpr (requires { DTypes::has(k, true); })
      return DTypes::has(k, entry.data[k] != nullptr);
    return entry.data[k] != nullptr;
  }

  OPTIMCORE_DEVICE_INLINE V read(int k) const { return get<Real, Real>(k); }
  OPTIMCORE_DEVICE_INLINE V read_half(int k) const { return from_half(read_bits(k)); }
  OPTIMCORE_DEVICE_INLINE Bits read_bits(int k) const {
    if constexpr (kWidth == 1) {
      return get<std::uint16_t, std::uint32_t>(k);
    } else {
      // Unpacking only after the last load lets all the loads be in flight together.
      Vector<std::uint32_t, kWidth / 2> pairs[kDepth] = {};
      each_access<std::uint16_t>(k, [&](int d, void* address) { fetch(k, pairs[d], address); });
      return unpack_pairs<kWidth, kDepth>(pairs);
    }
  }
  OPTIMCORE_DEVICE_INLINE Bits read_bytes(int k) const {
    return get<std::uint8_t, std::uint32_t>(k);
  }
  OPTIMCORE_DEVICE_INLINE Bits look_up_bytes(int k, const std::uint32_t* table) const {
    if constexpr (kWidth == kWideVector && kDepth == 1) {
      // One instruction picks each byte, where the compiler would shift and mask.
      uint2 words{};
      each_access<std::uint8_t>(k, [&](int /*d*/, void* address) { fetch(k, words, address); });
      return each_lane<kLanes>(
          [&](int i) { return table[__byte_perm(i < 4 ? words.x : words.y, 0, 0x4440 + i % 4)]; });
    } else {
      return look_up(table, read_bytes(k));
    }
  }
  OPTIMCORE_DEVICE_INLINE void write(int k, V x) const { put<Real>(k, x); }
  OPTIMCORE_DEVICE_INLINE void write_half(int k, V x) const {
    put_pairs(k, x, [](float a, float b) { return __floats2half2_rn(a, b); });
  }
  OPTIMCORE_DEVICE_INLINE void write_bfloat(int k, V x) const {
    put_pairs(k, x, [](float a, float b) { return __floats2bfloat162_rn(a, b); });
  }
  OPTIMCORE_DEVICE_INLINE void write_bits(int k, Bits x) const { put<std::uint16_t>(k, x); }

  OPTIMCORE_DEVICE_INLINE V without_padding(V x) const {
    return each_lane<kLanes>([&](int i) { return is_live(i / kWidth) ? x.v[i] : Real{0}; });
  }

  /// Each lane's place in the entry, or in the order that `strides` gives, modulo 2^32.
  OPTIMCORE_DEVICE_INLINE Bits positions(const std::int64_t* strides) const {
    const auto from = [&](std::int64_t first, std::int64_t step) {
      return each_lane<kLanes>([&](int i) -> std::uint32_t { return first + i * step; });
    };
    if (kDepth == 1 && strides == nullptr) return from(range.first, 1);
    if (kDepth == 1 && strides[1] % kWidth == 0)
      return from(strided_offset(strides, range.first), strides[2]);
    return each_lane<kLanes>([&](int i) -> std::uint32_t {
      const std::int64_t index = range.first + i / kWidth * range.stride + i % kWidth;
      return strides != nullptr ? strided_offset(strides, index) : index;
    });
  }

  /// For each lane, the entry of `values` for its block of `kBlock` elements.
  template <int kBlock, class Word>
  OPTIMCORE_DEVICE_INLINE Bits per_block(const Word* values) const {
    __builtin_assume(__isGlobal(values));
    return each_lane<kLanes>([&](int i) -> std::uint32_t {
      return is_live(i / kWidth) ? values[index_of(i / kWidth) / kBlock] : 0;
    });
  }

  /// Stores each block's top `level` in `tops`, and writes the bytes `encode(level, sign, top)`.
  /// A thread's lanes must be adjacent elements.
  template <int kBlock, class Word, class Encode>
  OPTIMCORE_DEVICE_INLINE void write_blocks(int k, Word* tops, Bits level, Bits sign,
                                            Encode encode) const {
    static_assert(kBlock <= 32 * kLanes, "a block must lie within one warp");
    constexpr int kTeam = kBlock / kLanes;
    __builtin_assume(__isGlobal(tops));
    std::uint32_t top = 0;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) top = ::max(top, level.v[i]);
    // The threads that are here are the first of their warp.
    const int lane = threadIdx.x % 32;
    const int present = lane + (range.end - range.position + kLanes - 1U) / kLanes;
    if (present >= 32) {
#pragma unroll
      for (int distance = kTeam / 2; distance > 0; distance /= 2)
        top = ::max(top, __shfl_xor_sync(~0U, top, distance));
    } else {
#pragma unroll 1
      for (int other = 0; other < kTeam; ++other) {
        const int source = lane / kTeam * kTeam + other;
        top = ::max(top, __shfl_sync((1U << present) - 1, top, source < present ? source : lane));
      }
    }
    if (lane % kTeam == 0) tops[index_of(0) / kBlock] = top;
    put<std::uint8_t>(k, encode(level, sign, Bits(top)));
  }

  /// For each lane, the value for its column of `matrix`, or else for its row.
  OPTIMCORE_DEVICE_INLINE V spread(const Real* values, const Matrix& matrix, bool by_column) const {
    V x(1);
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      if (!is_live(d)) continue;
      Place place = matrix.place_of(range.first + d * range.stride);
      const bool one_row = place.column + kWidth <= matrix.columns;
      const Real* from = values + (by_column ? place.column : place.row);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        if (one_row) {
          x.v[d * kWidth + i] = by_column || i == 0 ? __ldg(from + i) : x.v[d * kWidth];
        } else {
          x.v[d * kWidth + i] = __ldg(values + (by_column ? place.column : place.row));
          matrix.advance(place);
        }
      }
    }
    return x;
  }

  /// Each lane's common value and its own, from the `Run`s that `find(element)` gives.
  template <class Find>
  OPTIMCORE_DEVICE_INLINE std::array<V, 2> gather_runs(const Find& find) const {
    V common(1), own(1);
    if constexpr (Find::kRuns == Runs::of_vectors) {
      // With no branch between them, all these loads are in flight together.
#pragma unroll
      for (int d = 0; d < kDepth; ++d) {
        const Run<Real> run = find(index_of(is_live(d) ? d : 0));
        __builtin_assume(__isGlobal(run.own));
        const auto part = *reinterpret_cast<const Vector<Real, kWidth>*>(run.own);
#pragma unroll
        for (int i = 0; i < kWidth; ++i) {
          common.v[d * kWidth + i] = run.common;
          own.v[d * kWidth + i] = part.v[i];
        }
      }
    } else if constexpr (Find::kRuns == Runs::cheap_to_find) {
#pragma unroll
      for (int i = 0; i < kLanes; ++i) {
        const Run<Real> run = find(index_of(is_live(i / kWidth) ? i / kWidth : 0) + i % kWidth);
        __builtin_assume(__isGlobal(run.own));
        common.v[i] = run.common;
        own.v[i] = *run.own;
      }
    } else {
      // Each turn fills the lanes of one run. Indexing them by a variable would spill them.
#pragma unroll 1
      for (int first = 0, end = 0; first < kLanes && is_live(first / kWidth); first = end) {
        const Run<Real> run = find(index_of(first / kWidth) + first % kWidth);
        end = first + at_most(run.length, kWidth - first % kWidth);
#pragma unroll
        for (int i = 0; i < kLanes; ++i) {
          if (i < first || i >= end) continue;
          common.v[i] = run.common;
          own.v[i] = run.own[i - first];
        }
      }
    }
    return {common, own};
  }

  /// These lanes' place in a tile of shared memory that holds a chunk of float32.
  OPTIMCORE_DEVICE_INLINE void keep(float* tile, V x) const {
    each_part(tile, [&](int i, float& kept) { kept = x.v[i]; });
  }
  OPTIMCORE_DEVICE_INLINE V recall(float* tile) const {
    V x(0);
    each_part(tile, [&](int i, float& kept) { x.v[i] = kept; });
    return x;
  }

 private:
  OPTIMCORE_DEVICE_INLINE bool is_live(int d) const {
    return d == 0 || range.position + d * range.gap < range.end;
  }

  OPTIMCORE_DEVICE_INLINE std::uint64_t index_of(int d) const {
    return static_cast<std::uint64_t>(range.first + d * range.stride);
  }

  /// One instruction rounds two values.
  template <class Round>
  OPTIMCORE_DEVICE_INLINE void put_pairs(int k, V x, Round round) const {
    each_access<std::uint16_t>(k, [&](int d, void* address) {
      if constexpr (kWidth == 1) {
        const auto value = round(x.v[d], 0).x;
        *static_cast<std::decay_t<decltype(value)>*>(address) = value;
      } else {
        Vector<std::uint32_t, kWidth / 2> part;
#pragma unroll
        for (int i = 0; i < kWidth; i += 2) {
          const auto pair = round(x.v[d * kWidth + i], x.v[d * kWidth + i + 1]);
          part.v[i / 2] = reinterpret_cast<const std::uint32_t&>(pair);
        }
        send(k, part, address);
      }
    });
  }

  template <class Use>
  OPTIMCORE_DEVICE_INLINE void each_part(float* tile, Use use) const {
#pragma unroll
    for (int d = 0; d < kDepth && sizeof(Real) == sizeof(float); ++d) {
      if (!is_live(d)) continue;
      auto& part =
          reinterpret_cast<Vector<float, kWidth>*>(tile)[range.position / kWidth + d * kThreads];
#pragma unroll
      for (int i = 0; i < kWidth; ++i) use(d * kWidth + i, part.v[i]);
    }
  }

  static constexpr bool streams(int k) { return (kStreamed >> k & 1U) != 0 && kWidth > 1; }
  template <class T>
  using Words = std::conditional_t<sizeof(T) == 8, uint2, uint4>;

  template <class T>
  static OPTIMCORE_DEVICE_INLINE void fetch(int k, T& to, const void* address) {
    if constexpr (kStreamed != 0 && sizeof(T) == sizeof(Words<T>)) {
      if (streams(k)) {
        to = __builtin_bit_cast(T, __ldcs(static_cast<const Words<T>*>(address)));
        return;
      }
    }
    to = *static_cast<const T*>(address);
  }

  template <class T>
  static OPTIMCORE_DEVICE_INLINE void send(int k, const T& from, void* address) {
    if constexpr (kStreamed != 0 && sizeof(T) == sizeof(Words<T>)) {
      if (streams(k))
        return __stcs(static_cast<Words<T>*>(address), __builtin_bit_cast(Words<T>, from));
    }
    *static_cast<T*>(address) = from;
  }

  template <class Stored, class Use>
  OPTIMCORE_DEVICE_INLINE void each_access(int k, Use use) const {
    const std::int64_t* strides = kWidth == 1 ? strides_of(entry, stride_table, k) : nullptr;
    char* data = entry.data[k];
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      if (!is_live(d)) continue;
      const std::int64_t index = range.first + d * range.stride;
      char* address =
          data + (strides != nullptr ? strided_offset(strides, index) : index * sizeof(Stored));
      __builtin_assume(__isGlobal(address));
      use(d, address);
    }
  }

  template <class Stored, class Held>
  OPTIMCORE_DEVICE_INLINE Lanes<Held, kLanes> get(int k) const {
    Vector<Stored, kWidth> parts[kDepth] = {};
    each_access<Stored>(k, [&](int d, void* address) { fetch(k, parts[d], address); });
    return each_lane<kLanes>([&](int i) -> Held { return parts[i / kWidth].v[i % kWidth]; });
  }

  template <class Stored, class Held>
  OPTIMCORE_DEVICE_INLINE void put(int k, Lanes<Held, kLanes> x) const {
    each_access<Stored>(k, [&](int d, void* address) {
      Vector<Stored, kWidth> part;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) part.v[i] = static_cast<Stored>(x.v[d * kWidth + i]);
      send(k, part, address);
    });
  }
};

/// Calls `use(entry, type_identity<Access>)` with the best access to an entry. `vectors` says
/// whether the elements to come make whole vectors.
template <class K, int N, class Use>
OPTIMCORE_DEVICE_INLINE void with_access(const TensorEntry<N>& listed, bool vectors, Use&& use) {
  // With a local copy the compiler knows that stores do not change the pointers. A step has too
  // many to keep in registers, and reads them from the cache again.
  if constexpr (requires { typename K::FixedDTypes; }) {
    use(TensorEntry<N>(listed),
        std::type_identity<Access<typename K::FixedDTypes, N, K::kWidth, 1>>{});
  } else if (listed.dense && vectors) {
    const std::conditional_t<(N > kPair), const TensorEntry<N>&, TensorEntry<N>> entry = listed;
    dispatch_dtypes<K::kSpecialize>(entry, [&]<class DTypes>(DTypes) {
      constexpr int kWidth = 16 / sizeof(typename DTypes::Real);
      use(entry, std::type_identity<Access<DTypes, N, kWidth, K::kDepth, K::kStreamed>>{});
    });
  } else {
    dispatch_precision(listed, [&]<class DTypes>(DTypes) {
      constexpr int kBytes = K::kDepth > 1 ? 16 : 8;
      constexpr int kAccesses =
          K::kSpecialize == Specialize::bfloat16 ? 1 : kBytes / sizeof(typename DTypes::Real);
      use(listed, std::type_identity<Access<DTypes, N, 1, kAccesses>>{});
    });
  }
}

/// Calls `kernel(access, constants, more...)` for this thread's share of a chunk.
template <class K, int N, class... More>
OPTIMCORE_DEVICE_INLINE void for_each_vector(const K& kernel, const Pass<N>& pass, Chunk chunk,
                                             More&... more) {
  const auto run = [&]<class At>(const TensorEntry<N>& entry, std::type_identity<At>) {
    constexpr int kGap = kThreads * At::kWidth;
    const auto constants = kernel.template constants<typename At::Real>(chunk.entry);
#pragma unroll 1
    for (int at = threadIdx.x * At::kWidth; at < chunk.count; at += kGap * At::kDepth) {
      kernel(At{entry, pass.stride_table, {chunk.begin + at, kGap, at, kGap, chunk.count}},
             constants, more...);
    }
  };

#pragma unroll
  for (int k = 0; k < N; ++k) {
    if ((K::kPrefetched >> k & 1U) != 0)
      prefetch(pass.entries[chunk.entry], k, chunk.begin, chunk.count);
  }
  with_access<K>(pass.entries[chunk.entry], chunk.count % kVector == 0, run);
}

}  // namespace optimcore::detail::cuda
