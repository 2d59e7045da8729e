// Reductions that always go in the same order: no floating-point atomics. A thread sums in float32
// (compensated_sum.h), and threads are combined in double.
#pragma once

#include "backend/cuda/compensated_sum.h"
#include "backend/cuda/lanes.cuh"
#include "backend/cuda/tuning.h"

namespace optimcore::detail::cuda {

/// One thread's running reduction.
template <class Reducer>
class Accumulator {
 public:
  template <int N>
  OPTIMCORE_DEVICE_INLINE void add(Lanes<float, N> x) {
    sum_.add(x.v);
  }
  template <class T, int N, class Transform = Unchanged>
  OPTIMCORE_DEVICE_INLINE void add(Lanes<T, N> x, Transform transform = {}) {
#pragma unroll
    for (int i = 0; i < N; ++i) sum_.add_in_double(transform(static_cast<double>(x.v[i])));
  }
  OPTIMCORE_DEVICE_INLINE double total() const { return sum_.total(); }

 private:
  CompensatedSum<Reducer> sum_;
};

template <>
class Accumulator<MaxAbs> {
 public:
  template <class T, int N>
  OPTIMCORE_DEVICE_INLINE void add(Lanes<T, N> x) {
#pragma unroll
    for (int i = 0; i < N; ++i) take(x.v[i]);
  }
  OPTIMCORE_DEVICE_INLINE double total() const {
    return MaxAbs::combine<double>(wide_, __uint_as_float(bits_));
  }

 private:
  OPTIMCORE_DEVICE_INLINE void take(float x) {
    bits_ = ::max(bits_, __float_as_uint(x) & 0x7FFFFFFFU);
  }
  OPTIMCORE_DEVICE_INLINE void take(double x) { wide_ = MaxAbs::absorb(wide_, x); }

  std::uint32_t bits_ = 0;
  double wide_ = 0;
};

#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900
inline constexpr bool kHasFastDoubles = true;
#else
inline constexpr bool kHasFastDoubles = false;
#endif

/// One thread's running reductions, one for each place in a vector access. Each takes few terms at
/// a time, for which a compensated sum costs more than an A100's or an H100's doubles.
template <class Reducer, int kWidth>
struct Lanewise {
  Accumulator<Reducer> places[kWidth];

  template <class T, int N>
  OPTIMCORE_DEVICE_INLINE void add(Lanes<T, N> x) {
    using Term = std::conditional_t<kHasFastDoubles && !std::is_same_v<Reducer, MaxAbs>, double, T>;
#pragma unroll
    for (int i = 0; i < kWidth; ++i)
      places[i].add(each_lane<N / kWidth>([&](int d) -> Term { return x.v[d * kWidth + i]; }));
  }
};

/// Combines a value from each of `team` neighbouring threads, a power of two. The whole warp must
/// call it, and all of a team get the same result.
template <class Reducer, class T>
OPTIMCORE_DEVICE_INLINE T warp_reduce(T value, int team = 32) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) {
    if (distance < team) value = Reducer::combine(value, __shfl_xor_sync(~0U, value, distance));
  }
  return value;
}

/// One whole warp combines `kCount` values in shared memory.
template <class Reducer, int kCount>
OPTIMCORE_DEVICE_INLINE double warp_reduce_shared(const double* values) {
  const int lane = threadIdx.x % 32;
  double total = values[lane];
#pragma unroll
  for (int at = 32; at < kCount; at += 32) total = Reducer::combine(total, values[at + lane]);
  return warp_reduce<Reducer>(total);
}

/// Combines `kSums` values from each thread of the block. All of them get the same results. One
/// warp takes each sum, as that needs few instructions in double.
template <class Reducer, std::size_t kSums>
OPTIMCORE_DEVICE_INLINE std::array<double, kSums> block_reduce(std::array<double, kSums> values) {
  __shared__ double of_pairs[kSums][kThreads / 2], of_block[kSums];
#pragma unroll
  for (int k = 0; k < kSums; ++k) {
    const double pair = warp_reduce<Reducer>(values[k], 2);
    if (threadIdx.x % 2 == 0) of_pairs[k][threadIdx.x / 2] = pair;
  }
  __syncthreads();
  if (const unsigned warp = threadIdx.x / 32; warp < kSums) {
    const double total = warp_reduce_shared<Reducer, kThreads / 2>(of_pairs[warp]);
    if (threadIdx.x % 32 == 0) of_block[warp] = total;
  }
  __syncthreads();
#pragma unroll
  for (int k = 0; k < kSums; ++k) values[k] = of_block[k];
  return values;
}

template <class Reducer, std::size_t kSums>
OPTIMCORE_DEVICE_INLINE auto totals_of(const std::array<Accumulator<Reducer>, kSums>& sums) {
  std::array<double, kSums> totals;
#pragma unroll
  for (int k = 0; k < kSums; ++k) totals[k] = sums[k].total();
  return totals;
}

/// In the arithmetic of `Total`.
template <class Total, class T, int N>
OPTIMCORE_DEVICE_INLINE Total sum_of_squares(Lanes<T, N> x) {
  Total total = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) total = SumSquares::absorb<Total>(total, x.v[i]);
  return total;
}

/// For sums that no weight depends on. A few terms at a time are summed in plain float32.
template <class T, int N>
OPTIMCORE_DEVICE_INLINE void add_reported_squares(double& total, Lanes<T, N> x) {
  const T squares = sum_of_squares<T>(x);
  if (squares >= kLeastFloatSum && squares <= kLargestFloatSum) {
    total += squares;
  } else if (any(x != T(0))) {
    total += sum_of_squares<double>(x);
  }
}

/// A block's two sums of squares. They are in shared memory, and so take no registers when off.
class Tally {
 public:
  OPTIMCORE_DEVICE_INLINE explicit Tally(bool is_on) : is_on_(is_on) {
    if (is_on) totals()[threadIdx.x] = totals()[kThreads + threadIdx.x] = 0;
  }

  OPTIMCORE_DEVICE_INLINE bool is_on() const { return is_on_; }

  template <class V>
  OPTIMCORE_DEVICE_INLINE void add(int k, V x) const {
    add_reported_squares(totals()[k * kThreads + threadIdx.x], x);
  }

  /// The whole block must call it. Each of the first two warps then adds up one sum.
  OPTIMCORE_DEVICE_INLINE void save(double* first, double* second) const {
    __syncthreads();
    const int k = threadIdx.x / 32;
    if (k >= 2) return;
    const double total = warp_reduce_shared<Sum, kThreads>(totals() + k * kThreads);
    if (threadIdx.x % 32 == 0) *(k == 0 ? first : second) = total;
  }

 private:
  static OPTIMCORE_DEVICE_INLINE double* totals() {
    __shared__ double of_threads[2 * kThreads];
    return of_threads;
  }

  bool is_on_;
};

/// The block combines `count` sets of `kSums` values. Other blocks may just have written them, so
/// they are read past the L1 cache.
template <class Reducer, int kSums = 1>
OPTIMCORE_DEVICE_INLINE std::array<double, kSums> reduce_array(const double* values,
                                                               std::uint32_t count) {
  std::array<double, kSums> totals{};
#pragma unroll 8 / kSums
  for (std::uint32_t i = threadIdx.x; i < count; i += kThreads) {
#pragma unroll
    for (int k = 0; k < kSums; ++k)
      totals[k] = Reducer::combine(totals[k], __ldcg(values + std::size_t{i} * kSums + k));
  }
  return block_reduce<Reducer>(totals);
}

}  // namespace optimcore::detail::cuda
