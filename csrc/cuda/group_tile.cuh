// One block's visit to a tile of group norm.
//
// A strand is one of the `phases` interleaved shares of a channel's positions. With channels last
// a thread takes a strand of each channel in its vector. With channels first a team of threads
// takes one strand, and then another.
#pragma once

#include "cuda/access.cuh"
#include "cuda/accumulator.cuh"
#include "cuda/launch.cuh"
#include "kernels/group_norm.h"
#include "kernels/math.h"

namespace optimcore::detail::cuda {

template <class T, int N>
OPTIMCORE_KERNEL Lanes<T, N> sigmoid(Lanes<T, N> z) {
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

template <class T>
struct TileMemory {
  TwoSums strands[kThreads * kVector];  ///< By phase, then channel.
  ChannelTerms<T> terms[kCudaSlab];
};

template <class Direction, class Row, int kWidth, bool kChannelsLast>
class TileVisitor {
 public:
  using T = typename Row::Real;

  OPTIMCORE_KERNEL TileVisitor(const Direction& pass, std::uint32_t number, TileMemory<T>& shared)
      : pass_(pass), tiling_(pass.tiling), t_(pass.tiling.tile(number)), shared_(shared) {}

  OPTIMCORE_KERNEL void run(Visit visit) const {
    // The first elements are on their way while the terms are fetched.
    for_strands<true>([&](const Strand& strand) {
      if (strand.route.position >= strand.route.end) return;
      access<kDepth>(strand.route).prefetch(kInput);
      if (Direction::kBackward) access<kDepth>(strand.route).prefetch(kUpstream);
    });

    const int c = threadIdx.x;
    const bool has_channel = c < t_.channels;
    const int group = (t_.first_channel + c) / tiling_.per_group;
    TwoSums total{};
    if (!visit.measures) await_earlier_launch();
    if (has_channel) {
      ChannelTerms<T> terms = pass_.template begin<T>(t_, group, visit);
      pass_.read_affine(terms, t_.first_channel + c);
      if (!visit.measures) total = pass_.total_of(t_.sample, group);
      shared_.terms[c] = terms;
    }
    const auto peers = tiling_.within(t_, group);
    if (visit.measures) {
      __syncthreads();
      measure();
      __syncthreads();
      if (has_channel) {
        TwoSums own{};
#pragma unroll 4
        for (int phase = 0; phase < tiling_.phases; ++phase)
          own.add(shared_.strands[phase * t_.channels + c]);
        shared_.strands[c] =
            pass_.note_channel(t_, t_.first_channel + c, own, shared_.terms[c].weight);
      }
      __syncthreads();
#pragma unroll 4
      for (int peer = peers.begin; has_channel && peer < peers.end; ++peer)
        total.add(shared_.strands[peer]);
    }
    if (!visit.writes) {
      if (has_channel && c == peers.begin)
        pass_.note_group(t_, group, total, shared_.terms[c].mean);
      return;
    }
    if (has_channel)
      pass_.conclude(t_, group, total, shared_.terms[c].mean, c == peers.begin)(shared_.terms[c]);
    __syncthreads();
    for_strands([&](const Strand& strand) {
      const auto terms = terms_of<kDepth>(strand);
      along<kDepth>(strand, [&](const auto& at) { pass_.write(at, terms); });
    });
  }

 private:
  // Enough accesses for 32 to 64 bytes in flight from each thread.
  static constexpr int kDepth = Direction::kBackward && Row::kBytes > 2 ? 2 : 4;
  static constexpr int kMeasuringDepth = !Direction::kBackward && Row::kBytes == 2 ? 8 : kDepth;

  struct Strand {
    int channel, phase;
    bool leads;  ///< Whether it exists, and this is its team's first thread.
    Route route;
  };
  template <class Real>
  using Totals = Lanes<Real, kWidth>;

  template <int kAccesses>
  OPTIMCORE_KERNEL auto access(const Route& route) const {
    return Access<Row, kGroupNormOperands, kWidth, kAccesses>{pass_.item, pass_.walks, route};
  }

  /// All threads call `use` equally often, some with a route that has ended.
  template <bool kOnlyFirst = false, class Use>
  OPTIMCORE_KERNEL void for_strands(Use use) const {
    const int phases = tiling_.phases;
    const int thread = threadIdx.x;
    if constexpr (kChannelsLast) {
      const int phase = thread / (t_.channels / kWidth);
      const int channel = thread * kWidth - phase * t_.channels;
      const std::int64_t pitch = tiling_.channels;
      const int end = phase < phases ? t_.positions : 0;
      use(Strand{channel,
                 phase,
                 phase < phases,
                 {t_.origin + phase * pitch + channel, phases * pitch, phase, phases, end}});
    } else {
      const int shift = tiling_.team_shift;
      const int member = thread & ((1 << shift) - 1);
      const int gap = (phases << shift) * kWidth;
#pragma unroll 1
      for (int first = 0; first < (kOnlyFirst ? 1 : t_.channels * phases);
           first += kThreads >> shift) {
        const int number = first + (thread >> shift);
        const bool exists = number < t_.channels * phases;
        const int channel = exists ? number / phases : 0;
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

  template <int kAccesses, class Use>
  OPTIMCORE_KERNEL void along(const Strand& strand, Use use) const {
#pragma unroll 1
    for (Route route = strand.route; route.position < route.end;
         route.position += kAccesses * route.gap) {
      use(access<kAccesses>(route));
      route.first += kAccesses * route.stride;
    }
  }

  OPTIMCORE_KERNEL const ChannelTerms<T>& lane_terms(const Strand& strand, int lane) const {
    return shared_.terms[strand.channel + (kChannelsLast ? lane % kWidth : 0)];
  }

  template <int kAccesses>
  OPTIMCORE_KERNEL auto terms_of(const Strand& strand) const {
    return ChannelTerms<Lanes<T, kWidth * kAccesses>>::template from<T>([&](auto term) {
      return each_lane<kWidth * kAccesses>([&](int i) { return lane_terms(strand, i).*term; });
    });
  }

  /// A thread's sums are short, so they can be taken in the data's own precision.
  template <class Real, int kAccesses, class Terms>
  OPTIMCORE_KERNEL std::array<Totals<Real>, 2> add_up(const Strand& strand,
                                                      const Terms& terms) const {
    std::array<Totals<Real>, 2> sums = {Real{0}, Real{0}};
    along<kAccesses>(strand, [&](const auto& at) {
      const auto values = pass_.measure(at, terms);
#pragma unroll
      for (int i = 0; i < kWidth * kAccesses; ++i) {
        sums[0].v[i % kWidth] += values[0].v[i];
        sums[1].v[i % kWidth] = Direction::SecondReducer::absorb(sums[1].v[i % kWidth],
                                                                 static_cast<Real>(values[1].v[i]));
      }
    });
    return sums;
  }

  OPTIMCORE_KERNEL std::array<Totals<double>, 2> sums_of(const Strand& strand) const {
    auto terms = terms_of<kMeasuringDepth>(strand);
    // Going forward a thread measures from its own first values. An outlier as the group's pivot
    // would cost every thread its precision; that pivot is brought in afterwards, in double.
    Totals<T> own(0);
    const bool moves = strand.route.position < strand.route.end;
    if constexpr (!Direction::kBackward) {
      if (moves) own = load(access<1>(strand.route), kInput);
      terms.mean = each_lane<kWidth * kMeasuringDepth>([&](int i) { return own.v[i % kWidth]; });
    }
    const auto quick = add_up<T, kMeasuringDepth>(strand, terms);
    std::array<Totals<double>, 2> sums = {widened(quick[0]), widened(quick[1])};
    if constexpr (!Direction::kBackward) {
      // Squares that overflowed, or that may have underflowed where that matters, are taken again.
      if (sizeof(T) == sizeof(float) && (any(quick[1] > T(3e38)) || pass_.eps < 1e-25)) {
        auto single = terms_of<1>(strand);
        single.mean = own;
        sums = add_up<double, 1>(strand, single);
      }
      const Route& route = strand.route;
      const double count = moves ? (route.end - route.position - 1) / route.gap + 1 : 0;
      const auto offset = widened(own) - widened(terms_of<1>(strand).mean);
      const auto moved = multiply_add(offset, Totals<double>(count), sums[0]);
      sums = {moved, multiply_add(offset, sums[0] + moved, sums[1])};
    }
    return sums;
  }

  OPTIMCORE_KERNEL void measure() const {
    for_strands([&](const Strand& strand) {
      const auto sums = sums_of(strand);
      TwoSums* out = shared_.strands + strand.phase * t_.channels + strand.channel;
      TwoSums team{};
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        if (kChannelsLast && strand.leads) out[i] = {sums[0].v[i], sums[1].v[i]};
        team.add({sums[0].v[i], sums[1].v[i]});
      }
      if constexpr (!kChannelsLast) {
        const int size = 1 << tiling_.team_shift;
        team = {warp_fold<Sum>(team.first, size), warp_fold<Sum>(team.second, size)};
        if (strand.leads) *out = team;
      }
    });
  }

  static OPTIMCORE_KERNEL Totals<double> widened(Totals<T> x) {
    return each_lane<kWidth>([&](int i) -> double { return x.v[i]; });
  }

  const Direction& pass_;
  const GroupTiling& tiling_;
  const GroupTile t_;
  TileMemory<T>& shared_;
};

}  // namespace optimcore::detail::cuda
