// How kernels reach memory. Neighbouring threads always touch neighbouring elements.
#pragma once

#include "cuda/lanes.cuh"
#include "cuda/prefetch.cuh"
#include "cuda/tuning.h"
#include "kernels/codes.h"
#include "kernels/matrix.h"
#include "kernels/rows.h"

namespace optimcore::detail::cuda {

template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Vector {
  T v[kCount];
};

/// Out of line: it divides, and only strided views need it.
static __device__ __noinline__ std::int64_t strided_offset(const std::int64_t* walk,
                                                           std::int64_t index) {
  return offset_in(walk, index);
}

/// A thread's way through some elements: access `d` starts at element `first + d * stride`, and
/// exists if `position + d * gap < end`. The first always does.
struct Route {
  std::int64_t first, stride;
  int position, gap, end;
};

/// One thread's lanes: `kDepth` accesses of `kWidth` elements. Those that do not exist read as
/// zeros. Width 1 serves any layout. `kStreamed` has a bit for each operand that need not be
/// cached.
template <class Row, int N, int kAccessWidth, int kAccesses, unsigned kStreamed = 0>
struct Access {
  static constexpr int kWidth = kAccessWidth;
  static constexpr int kDepth = kAccesses;
  static constexpr int kLanes = kWidth * kDepth;
  using Real = typename Row::Real;
  using V = Lanes<Real, kLanes>;
  using Bits = Lanes<std::uint32_t, kLanes>;

  const Item<N>& item;
  const std::int64_t* walks;
  Route route;

  OPTIMCORE_KERNEL DType dtype(int k) const { return Row::dtype(k, item.dtype[k]); }
  OPTIMCORE_KERNEL bool has(int k) const {
    if constexpr (requires { Row::has(k, true); }) return Row::has(k, item.data[k] != nullptr);
    return item.data[k] != nullptr;
  }

  OPTIMCORE_KERNEL V read(int k) const { return get<Real, Real>(k); }
  OPTIMCORE_KERNEL V read_half(int k) const { return from_half(read_bits(k)); }
  OPTIMCORE_KERNEL Bits read_bits(int k) const {
    if constexpr (kWidth == 1) {
      return get<std::uint16_t, std::uint32_t>(k);
    } else {
      // Unpacking only after the last load lets all the loads be in flight together.
      Vector<std::uint32_t, kWidth / 2> pairs[kDepth] = {};
      each_access<std::uint16_t>(k, [&](int d, void* address) { fetch(k, pairs[d], address); });
      return each_lane<kLanes>([&](int i) {
        const std::uint32_t pair = pairs[i / kWidth].v[i % kWidth / 2];
        return i % 2 == 0 ? pair & 0xFFFFU : pair >> 16;
      });
    }
  }
  OPTIMCORE_KERNEL Bits read_bytes(int k) const { return get<std::uint8_t, std::uint32_t>(k); }
  OPTIMCORE_KERNEL void write(int k, V x) const { put<Real>(k, x); }
  OPTIMCORE_KERNEL void write_half(int k, V x) const {
    put_pairs(k, x, [](float a, float b) { return __floats2half2_rn(a, b); });
  }
  OPTIMCORE_KERNEL void write_bfloat(int k, V x) const {
    put_pairs(k, x, [](float a, float b) { return __floats2bfloat162_rn(a, b); });
  }
  OPTIMCORE_KERNEL void write_bits(int k, Bits x) const { put<std::uint16_t>(k, x); }

  OPTIMCORE_KERNEL V without_padding(V x) const {
    return each_lane<kLanes>([&](int i) { return is_live(i / kWidth) ? x.v[i] : Real{0}; });
  }

  /// Each lane's place in the item, or in the order that `walk` gives, modulo 2^32.
  OPTIMCORE_KERNEL Bits positions(const std::int64_t* walk) const {
    const auto from = [&](std::int64_t first, std::int64_t step) {
      return each_lane<kLanes>([&](int i) -> std::uint32_t { return first + i * step; });
    };
    if (kDepth == 1 && walk == nullptr) return from(route.first, 1);
    if (kDepth == 1 && walk[1] % kWidth == 0)
      return from(strided_offset(walk, route.first), walk[2]);
    return each_lane<kLanes>([&](int i) -> std::uint32_t {
      const std::int64_t index = route.first + i / kWidth * route.stride + i % kWidth;
      return walk != nullptr ? strided_offset(walk, index) : index;
    });
  }

  /// For each lane, the entry of `values` for its block of state (kernels/codes.h).
  OPTIMCORE_KERNEL Bits per_block(const std::uint16_t* values) const {
    __builtin_assume(__isGlobal(values));
    return each_lane<kLanes>([&](int i) -> std::uint32_t {
      return is_live(i / kWidth) ? values[block_of(i / kWidth)] : 0;
    });
  }

  /// Stores each block's top `level` in `tops`, and writes the bytes `encode(level, sign, top)`.
  template <class Encode>
  OPTIMCORE_KERNEL void write_blocks(int k, std::uint16_t* tops, Bits level, Bits sign,
                                     Encode encode) const {
    static_assert(kDepth == 1);
    constexpr int kTeam = kStateBlock / kWidth;
    __builtin_assume(__isGlobal(tops));
    std::uint32_t top = 0;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) top = ::max(top, level.v[i]);
    // The threads that are here are the first of their warp.
    const int lane = threadIdx.x % 32;
    const int present = lane + (route.end - route.position + kWidth - 1U) / kWidth;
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
    if (lane % kTeam == 0) tops[block_of(0)] = top;
    put<std::uint8_t>(k, encode(level, sign, Bits(top)));
  }

  /// For each lane, the value for its column of `matrix`, or else for its row.
  OPTIMCORE_KERNEL V spread(const Real* values, const Matrix& matrix, bool by_column) const {
    V x(1);
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      if (!is_live(d)) continue;
      Place place = matrix.place_of(route.first + d * route.stride);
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

  /// These lanes' place in a tile of shared memory that holds a chunk of float32.
  OPTIMCORE_KERNEL void keep(float* tile, V x) const {
    each_part(tile, [&](int i, float& kept) { kept = x.v[i]; });
  }
  OPTIMCORE_KERNEL V recall(float* tile) const {
    V x(0);
    each_part(tile, [&](int i, float& kept) { x.v[i] = kept; });
    return x;
  }

 private:
  OPTIMCORE_KERNEL bool is_live(int d) const {
    return d == 0 || route.position + d * route.gap < route.end;
  }

  OPTIMCORE_KERNEL std::uint64_t block_of(int d) const {
    return static_cast<std::uint64_t>(route.first + d * route.stride) / kStateBlock;
  }

  /// One instruction rounds two values.
  template <class Round>
  OPTIMCORE_KERNEL void put_pairs(int k, V x, Round round) const {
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
  OPTIMCORE_KERNEL void each_part(float* tile, Use use) const {
#pragma unroll
    for (int d = 0; d < kDepth && sizeof(Real) == sizeof(float); ++d) {
      if (!is_live(d)) continue;
      auto& part =
          reinterpret_cast<Vector<float, kWidth>*>(tile)[route.position / kWidth + d * kThreads];
#pragma unroll
      for (int i = 0; i < kWidth; ++i) use(d * kWidth + i, part.v[i]);
    }
  }

  static constexpr bool streams(int k) { return (kStreamed >> k & 1U) != 0 && kWidth > 1; }
  template <class T>
  using Words = std::conditional_t<sizeof(T) == 8, uint2, uint4>;

  template <class T>
  static OPTIMCORE_KERNEL void fetch(int k, T& to, const void* address) {
    if constexpr (kStreamed != 0 && sizeof(T) == sizeof(Words<T>)) {
      if (streams(k)) {
        to = __builtin_bit_cast(T, __ldcs(static_cast<const Words<T>*>(address)));
        return;
      }
    }
    to = *static_cast<const T*>(address);
  }

  template <class T>
  static OPTIMCORE_KERNEL void send(int k, const T& from, void* address) {
    if constexpr (kStreamed != 0 && sizeof(T) == sizeof(Words<T>)) {
      if (streams(k))
        return __stcs(static_cast<Words<T>*>(address), __builtin_bit_cast(Words<T>, from));
    }
    *static_cast<T*>(address) = from;
  }

  template <class Stored, class Use>
  OPTIMCORE_KERNEL void each_access(int k, Use use) const {
    const std::int64_t* walk = kWidth == 1 ? walk_of(item, walks, k) : nullptr;
    char* data = item.data[k];
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      if (!is_live(d)) continue;
      const std::int64_t index = route.first + d * route.stride;
      char* address =
          data + (walk != nullptr ? strided_offset(walk, index) : index * sizeof(Stored));
      __builtin_assume(__isGlobal(address));
      use(d, address);
    }
  }

  template <class Stored, class Held>
  OPTIMCORE_KERNEL Lanes<Held, kLanes> get(int k) const {
    Vector<Stored, kWidth> parts[kDepth] = {};
    each_access<Stored>(k, [&](int d, void* address) { fetch(k, parts[d], address); });
    return each_lane<kLanes>([&](int i) -> Held { return parts[i / kWidth].v[i % kWidth]; });
  }

  template <class Stored, class Held>
  OPTIMCORE_KERNEL void put(int k, Lanes<Held, kLanes> x) const {
    each_access<Stored>(k, [&](int d, void* address) {
      Vector<Stored, kWidth> part;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) part.v[i] = static_cast<Stored>(x.v[d * kWidth + i]);
      send(k, part, address);
    });
  }
};

/// Calls `use(item, type_identity<Access>)` with the best access to an item. `vectors` says whether
/// the elements to come make whole vectors.
template <class K, int N, class Use>
OPTIMCORE_KERNEL void with_access(const Item<N>& listed, bool vectors, Use&& use) {
  // With a local copy the compiler knows that stores do not change the pointers. A step has too
  // many to keep in registers, and reads them from the cache again.
  if constexpr (requires { typename K::OnlyRow; }) {
    use(Item<N>(listed), std::type_identity<Access<typename K::OnlyRow, N, K::kWidth, 1>>{});
  } else if (listed.dense && vectors) {
    const std::conditional_t<(N > kPair), const Item<N>&, Item<N>> item = listed;
    with_row<K::kRows>(item, [&]<class Row>(Row) {
      constexpr int kWidth = 16 / sizeof(typename Row::Real);
      use(item, std::type_identity<Access<Row, N, kWidth, K::kDepth, K::kStreamed>>{});
    });
  } else {
    with_general_row(listed, [&]<class Row>(Row) {
      constexpr int kBytes = K::kDepth > 1 ? 16 : 8;
      constexpr int kAccesses = K::kRows == Rows::few ? 1 : kBytes / sizeof(typename Row::Real);
      use(listed, std::type_identity<Access<Row, N, 1, kAccesses>>{});
    });
  }
}

/// Calls `kernel(access, constants, more...)` for this thread's share of a chunk.
template <class K, int N, class... More>
OPTIMCORE_KERNEL void sweep(const K& kernel, const Pass<N>& pass, Chunk chunk, More&... more) {
  const auto run = [&]<class At>(const Item<N>& item, std::type_identity<At>) {
    constexpr int kGap = kThreads * At::kWidth;
    const auto constants = kernel.template constants<typename At::Real>(chunk.item);
#pragma unroll 1
    for (int at = threadIdx.x * At::kWidth; at < chunk.count; at += kGap * At::kDepth) {
      kernel(At{item, pass.walks, {chunk.begin + at, kGap, at, kGap, chunk.count}}, constants,
             more...);
    }
  };

#pragma unroll
  for (int k = 0; k < N; ++k) {
    if ((K::kPrefetched >> k & 1U) != 0)
      prefetch(pass.items[chunk.item], k, chunk.begin, chunk.count);
  }
  with_access<K>(pass.items[chunk.item], chunk.count % kVector == 0, run);
}

}  // namespace optimcore::detail::cuda
