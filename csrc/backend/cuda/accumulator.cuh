// Reductions in double, always in the same order: no floating-point atomics.
#pragma once

#include "backend/cuda/lanes.cuh"
#include "backend/cuda/tuning.h"
#include "backend/reducers.h"

namespace optimcore::detail::cuda {

/// One thread's running reduction.
template <class Reducer>
struct Accumulator {
  double total = 0;

  template <class T, int N, class Transform = Unchanged>
  OPTIMCORE_DEVICE_INLINE void add(Lanes<T, N> x, Transform transform = {}) {
#pragma unroll
    for (int i = 0; i < N; ++i)
      total = Reducer::absorb(total, transform(static_cast<double>(x.v[i])));
  }
};

/// One thread's running reductions, one for each place in a vector access.
template <class Reducer, int kWidth>
struct Lanewise {
  double totals[kWidth] = {};

  template <class T, int N>
  OPTIMCORE_DEVICE_INLINE void add(Lanes<T, N> x) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      totals[i % kWidth] = Reducer::absorb(totals[i % kWidth], static_cast<double>(x.v[i]));
    }
  }
};

/// Combines a value from each of `team` neighbouring threads, a power of two. The whole warp must
/// call it, and all of a team get the same result.
template <class Reducer>
OPTIMCORE_DEVICE_INLINE double warp_reduce(double value, int team = 32) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) {
    if (distance < team) value = Reducer::combine(value, __shfl_xor_sync(~0U, value, distance));
  }
  return value;
}

/// Combines a value from each thread of the block. All of them get the same result.
template <class Reducer>
OPTIMCORE_DEVICE_INLINE double block_reduce(double value) {
  __shared__ double per_warp[kThreads / 32];
  value = warp_reduce<Reducer>(value);
  __syncthreads();  // An earlier reduction may still be reading.
  if (threadIdx.x % 32 == 0) per_warp[threadIdx.x / 32] = value;
  __syncthreads();
  double total = per_warp[0];
#pragma unroll
  for (int warp = 1; warp < kThreads / 32; ++warp) total = Reducer::combine(total, per_warp[warp]);
  return total;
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
    double& total = totals()[k * kThreads + threadIdx.x];
    Accumulator<SumSquares> sum{total};
    sum.add(x);
    total = sum.total;
  }

  /// The whole block must call it. Each of the first two warps then adds up one sum.
  OPTIMCORE_DEVICE_INLINE void save(double* first, double* second) const {
    __syncthreads();
    const int k = threadIdx.x / 32, lane = threadIdx.x % 32;
    if (k >= 2) return;
    double total = 0;
#pragma unroll
    for (int at = 0; at < kThreads; at += 32) total += totals()[k * kThreads + at + lane];
    total = warp_reduce<Sum>(total);
    if (lane == 0) *(k == 0 ? first : second) = total;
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
#pragma unroll
  for (int k = 0; k < kSums; ++k) totals[k] = block_reduce<Reducer>(totals[k]);
  return totals;
}

}  // namespace optimcore::detail::cuda
