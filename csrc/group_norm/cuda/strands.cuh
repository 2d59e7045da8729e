// How a block's threads go over the elements of a tile of group norm.
//
// A strand is one of the `phases` interleaved shares of a channel's positions. With channels last
// a thread takes a strand of each channel in its vector. With channels first a team of threads
// takes one strand, and then another.
#pragma once

#include "backend/cuda/access.cuh"
#include "backend/cuda/accumulator.cuh"
#include "backend/math.h"
#include "group_norm/cuda/staged.cuh"

namespace optimcore::detail::cuda {

template <class T, int N>
OPTIMCORE_DEVICE_INLINE Lanes<T, N> sigmoid(Lanes<T, N> z) {
  return each_lane<N>([&](int i) -> T {
    if constexpr (sizeof(T) == sizeof(float)) {
      // The hardware's approximations are good to a few units in the last place.
      float power = 0;
      float share = 0;
      asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(z.v[i] * -1.44269504F));
      asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(share) : "f"(1 + power));
      return share;
    } else {
      return 1 / (1 + exponential<double>(-z.v[i]));
    }
  });
}

/// `warp_reduce<Sum>` of both sums, with half as many additions of doubles: after one exchange,
/// each half of the team adds up one sum.
OPTIMCORE_DEVICE_INLINE TwoSums team_total(TwoSums own, int team) {
  if (team == 1) return own;
  const int half = team / 2;
  const bool is_upper = (threadIdx.x & half) != 0;
  const double received = __shfl_xor_sync(~0U, is_upper ? own.first : own.second, half);
  const double kept = warp_reduce<Sum>((is_upper ? own.second : own.first) + received, half);
  const double other = __shfl_xor_sync(~0U, kept, half);
  return is_upper ? TwoSums{other, kept} : TwoSums{kept, other};
}

template <class T>
struct TileMemory {
  TwoSums strands[kThreads * kVector];  ///< By phase, then channel.
  ChannelTerms<T> terms[kCudaSlab];
};

template <class Direction, class DTypes, int kWidth, bool kChannelsLast, bool kStaged>
class TileStrands {
 public:
  using T = typename DTypes::Real;

  OPTIMCORE_DEVICE_INLINE TileStrands(const Direction& pass, const GroupTile& t,
                                      TileMemory<T>& shared)
      : pass_(pass), tiling_(pass.tiling), t_(t), shared_(shared) {}

  /// Leaves each strand's sums in shared memory. It waits for the block to store the terms.
  OPTIMCORE_DEVICE_INLINE void measure() const {
    if constexpr (kStaged) await_staging();
    if (kNeedsTermsFirst) __syncthreads();
    for_strands([&](const Strand& strand) {
      const auto sums = sums_of(strand);
      TwoSums* out = shared_.strands + strand.phase * t_.channels + strand.channel;
      const int team = kChannelsLast ? 1 : 1 << tiling_.team_shift;
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        const TwoSums total = team_total({sums[0].v[i], sums[1].v[i]}, team);
        if (strand.leads) out[i] = total;
      }
    });
  }

  OPTIMCORE_DEVICE_INLINE void write() const {
    // What was read last is the likeliest to be in the cache, and is not needed again.
    for_strands<true>([&](Strand strand) {
      ThreadRange& range = strand.range;
      if constexpr (!kStaged) {
        range.first += (accesses_in(range) - 1) * range.stride;
        range.stride = -range.stride;
      }
      along<kDepth, ~0U>(strand, terms_of(strand),
                         [&](const auto& at, const auto& terms) { pass_.write(at, terms); });
    });
  }

 private:
  /// Otherwise the loads start at once, and the terms are needed only at the end.
  static constexpr bool kNeedsTermsFirst = Direction::kBackward || !kChannelsLast || kStaged;
  // Enough accesses for 32 to 64 bytes in flight from each thread.
  static constexpr int kDepth =
      (Direction::kBackward && (DTypes::kBytes > 2 || kChannelsLast)) || kWidth > kVector ? 2 : 4;
  static constexpr int kMeasuringDepth =
      kDepth * (!Direction::kBackward && DTypes::kBytes == 2 && !kStaged ? 2 : 1);

  struct Strand {
    int channel, phase;
    bool leads;  ///< Whether it exists, and this is its team's first thread.
    ThreadRange range;
  };
  /// The channels that a thread is in at once.
  static constexpr int kOwn = kChannelsLast ? kWidth : 1;
  template <class Real>
  using Totals = Lanes<Real, kOwn>;
  using Terms = ChannelTerms<Totals<T>>;

  OPTIMCORE_DEVICE_INLINE int accesses_in(const ThreadRange& range) const {
    return range.position < range.end ? (range.end - range.position - 1) / tiling_.by_gap + 1 : 0;
  }

  /// At the strand's present position, which is `range` in global memory.
  template <int kAccesses, unsigned kStreamed = 0>
  OPTIMCORE_DEVICE_INLINE auto access(const Strand& strand, const ThreadRange& range) const {
    using At = Access<DTypes, kGroupNormOperands, kWidth, kAccesses, kStreamed>;
    const At at{pass_.entry, pass_.stride_table, range};
    if constexpr (kStaged) {
      const int per_position = kChannelsLast ? tiling_.slab_channels : 1;
      const int per_channel = kChannelsLast ? 1 : tiling_.span_positions;
      const int first = strand.range.position * per_position + strand.channel * per_channel;
      return StagedAccess<At>{at, tiling_, first, strand.range.gap * per_position};
    } else {
      return at;
    }
  }

  /// All threads call `use` equally often, some with a range that has ended.
  template <bool kReversed = false, class Use>
  OPTIMCORE_DEVICE_INLINE void for_strands(Use use) const {
    const int phases = tiling_.phases;
    const int thread = threadIdx.x;
    if constexpr (kChannelsLast) {
      const int phase = thread / tiling_.by_row;
      const int channel = thread * kWidth - phase * tiling_.slab_channels;
      const std::int64_t pitch = tiling_.channels;
      const bool exists = phase < phases && channel < t_.channels;
      const int end = exists ? t_.positions : 0;
      use(Strand{channel,
                 phase,
                 exists,
                 {t_.origin + phase * pitch + channel, phases * pitch, phase, phases, end}});
    } else {
      const int shift = tiling_.team_shift;
      const int member = thread & ((1 << shift) - 1);
      const int gap = (phases << shift) * kWidth;
#pragma unroll 1
      for (int first = 0; first < t_.channels * phases; first += kThreads >> shift) {
        const int turn = first + (thread >> shift);
        const bool exists = turn < t_.channels * phases;
        const int number = !exists ? 0 : kReversed ? t_.channels * phases - 1 - turn : turn;
        const int channel = number >> (__ffs(phases) - 1);
        const int phase = number - channel * phases;
        const int position = ((phase << shift) + member) * kWidth;
        const std::int64_t start = t_.origin + channel * tiling_.positions + position;
        use(Strand{channel,
                   phase,
                   exists && member == 0,
                   {start, gap, position, gap, exists ? t_.positions : 0}});
      }
    }
  }

  /// Calls `use(access, terms for its lanes)` all along a strand.
  template <int kAccesses, unsigned kStreamed = 0, class Use>
  OPTIMCORE_DEVICE_INLINE void along(Strand strand, const Terms& terms, Use use) const {
    ThreadRange& range = strand.range;
    const auto take = [&]<class At>(const At& at) {
      use(at, ChannelTerms<typename At::V>::template from<Totals<T>>([&](auto term) {
            return each_lane<At::kLanes>([&](int i) { return (terms.*term).v[i % kOwn]; });
          }));
      range.position += At::kDepth * range.gap;
      range.first += At::kDepth * range.stride;
    };
    if constexpr (kWidth > 1 && kAccesses > 1) {
      // These accesses all exist, and the compiler can see it.
#pragma unroll 1
      while (range.position + (kAccesses - 1) * range.gap < range.end) {
        take(access<kAccesses, kStreamed>(strand, {range.first, range.stride, 0, 0, 1}));
      }
    }
    constexpr int kAtEnd = kStaged ? 1 : kWidth == 1 ? kAccesses : (kAccesses + 1) / 2;
#pragma unroll 1
    while (range.position < range.end) take(access<kAtEnd, kStreamed>(strand, range));
  }

  OPTIMCORE_DEVICE_INLINE Terms terms_of(const Strand& strand) const {
    return Terms::template from<T>([&](auto term) {
      return each_lane<kOwn>([&](int i) { return shared_.terms[strand.channel + i].*term; });
    });
  }

  /// A thread's sums are short, so they can be taken in the data's own precision.
  template <class Real, int kAccesses>
  OPTIMCORE_DEVICE_INLINE std::array<Totals<Real>, 2> add_up(const Strand& strand,
                                                             const Terms& terms) const {
    std::array<Totals<Real>, 2> sums = {Real{0}, Real{0}};
    along<kAccesses>(strand, terms, [&]<class At>(const At& at, const auto& spread) {
      const auto values = pass_.measure(at, spread);
#pragma unroll
      for (int i = 0; i < At::kLanes; ++i) {
        sums[0].v[i % kOwn] += values[0].v[i];
        sums[1].v[i % kOwn] = Direction::SecondReducer::absorb(sums[1].v[i % kOwn],
                                                               static_cast<Real>(values[1].v[i]));
      }
    });
    return sums;
  }

  OPTIMCORE_DEVICE_INLINE std::array<Totals<double>, 2> sums_of(const Strand& strand) const {
    Terms terms = Direction::kBackward ? terms_of(strand) : Terms{};
    // Going forward a thread measures from its own first values. An outlier as the group's pivot
    // would cost every thread its precision; that pivot is brought in afterwards, in double.
    const ThreadRange& range = strand.range;
    if (!Direction::kBackward && range.position < range.end) {
      const auto first = load(access<1>(strand, range), kInput);
      terms.mean = each_lane<kOwn>([&](int i) { return first.v[i]; });
      if constexpr (kOwn < kWidth) {
        const auto quarter = first * T(0.25);
        terms.mean = (quarter.v[0] + quarter.v[1]) + (quarter.v[2] + quarter.v[3]);
      }
    }
    const auto quick = add_up<T, kMeasuringDepth>(strand, terms);
    std::array<Totals<double>, 2> sums = {widened(quick[0]), widened(quick[1])};
    if constexpr (!Direction::kBackward) {
      // SumSquares that overflowed, or that may have underflowed where that matters, are taken
      // again.
      if (sizeof(T) == sizeof(float) && (any(quick[1] > T(3e38)) || pass_.eps < 1e-25)) {
        sums = add_up<double, 1>(strand, terms);
      }
      if (!kNeedsTermsFirst) __syncthreads();
      const auto offset = widened(terms.mean) - widened(terms_of(strand).mean);
      const auto moved =
          multiply_add(offset, Totals<double>(accesses_in(range) * (kWidth / kOwn)), sums[0]);
      sums = {moved, multiply_add(offset, sums[0] + moved, sums[1])};
    }
    return sums;
  }

  static OPTIMCORE_DEVICE_INLINE Totals<double> widened(Totals<T> x) {
    return each_lane<kOwn>([&](int i) -> double { return x.v[i]; });
  }

  const Direction& pass_;
  const GroupTiling& tiling_;
  const GroupTile& t_;
  TileMemory<T>& shared_;
};

}  // namespace optimcore::detail::cuda
