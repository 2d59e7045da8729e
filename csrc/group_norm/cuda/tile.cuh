// One block's visit to a tile of group norm: everything between the loops over its elements.
//
// A small input gives each block a few microseconds of work, so every wait in here counts.
#pragma once

#include "backend/cuda/cluster.cuh"
#include "backend/cuda/launch.cuh"
#include "group_norm/cuda/strands.cuh"

namespace optimcore::detail::cuda {

template <class Direction, class DTypes, int kWidth, bool kChannelsLast, bool kStaged>
class TileVisitor {
 public:
  using T = typename DTypes::Real;

  OPTIMCORE_DEVICE_INLINE TileVisitor(const Direction& pass, std::uint32_t number,
                                      TileMemory<T>& shared)
      : pass_(pass), tiling_(pass.tiling), t_(pinned(pass.tiling.tile(number))), shared_(shared) {}

  OPTIMCORE_DEVICE_INLINE void run(Visit visit) const {
    const TileStrands<Direction, DTypes, kWidth, kChannelsLast, kStaged> strands(pass_, t_,
                                                                                 shared_);
    // A second visit starts only once the first has seen the work before it finish. So until it
    // needs the first's sums, it need not wait.
    if (visit.measures) await_previous_grid();
    if constexpr (kStaged) {
      start_staging<DTypes::kBytes, kChannelsLast>(pass_, t_, kInput);
      if (Direction::kBackward) start_staging<DTypes::kBytes, kChannelsLast>(pass_, t_, kUpstream);
    }
    // The last threads read these while the first read the group's terms.
    if (const int c = kThreads - 1 - threadIdx.x; c < t_.channels)
      pass_.template read_affine<DTypes>(shared_.terms[c], t_.first_channel + c);
    if (visit.measures) {
      if (const int c = threadIdx.x; c < t_.channels)
        start(c, pass_.template begin<DTypes>(t_, group_of(c), {true, false}));
      strands.measure();
      __syncthreads();
      add_up_phases();
    }
    const TwoSums* by_channel = tiling_.clustered ? add_up_cluster() : shared_.strands;
    __syncthreads();
    if (!visit.measures) await_previous_grid();
    settle_groups(visit, by_channel);
    if (!visit.writes) return;
    __syncthreads();
    strands.write();
    if (tiling_.clustered) await_cluster();  // The others may not have read this block's sums yet.
  }

 private:
  /// Or the compiler would work these out again wherever they are used, to save registers.
  static OPTIMCORE_DEVICE_INLINE GroupTile pinned(GroupTile t) {
    asm volatile("" : "+l"(t.origin), "+r"(t.channels), "+r"(t.positions));
    return t;
  }

  OPTIMCORE_DEVICE_INLINE int group_of(int c) const {
    return (t_.first_channel + c) / tiling_.by_per_group;
  }

  OPTIMCORE_DEVICE_INLINE void start(int c, const ChannelTerms<T>& of_group) const {
    shared_.terms[c].mean = of_group.mean;
    shared_.terms[c].rstd = of_group.rstd;
  }

  /// Leaves each channel's part in its group's sums in its first strand's place.
  OPTIMCORE_DEVICE_INLINE void add_up_phases() const {
    const int c = threadIdx.x;
    if (c >= t_.channels) return;
    const TwoSums own = sum_unrolled<8>(
        0, tiling_.phases, 1, [&](int phase) { return shared_.strands[phase * t_.channels + c]; });
    shared_.strands[c] = pass_.note_channel(t_, t_.first_channel + c, own, shared_.terms[c].weight);
  }

  /// Adds up those parts over the cluster's blocks, and returns where the totals are.
  OPTIMCORE_DEVICE_INLINE const TwoSums* add_up_cluster() const {
    TwoSums* totals = shared_.strands + kCudaSlab;
    arrive_in_cluster();
    await_cluster();
    if (const int c = threadIdx.x; c < t_.channels) {
      totals[c] = sum_unrolled<kLargestCluster>(
          0, tiling_.spans, 1, [&](int span) { return in_block(span, shared_.strands[c]); });
    }
    leave_cluster();
    return totals;
  }

  /// A team of threads adds up each group's sums, and notes them or completes its channels' terms.
  OPTIMCORE_DEVICE_INLINE void settle_groups(Visit visit, const TwoSums* by_channel) const {
    const int shift = tiling_.group_team_shift;
    const int team = 1 << shift;
    const int member = threadIdx.x & (team - 1);
    const int last = group_of(t_.channels - 1);
    const int in_warp = threadIdx.x % 32 >> shift;
#pragma unroll 1
    for (int group = group_of(0) + (threadIdx.x >> shift); group - in_warp <= last;
         group += kThreads >> shift) {
      const auto peers = tiling_.within(t_, group);
      ChannelTerms<T> terms{};
      TwoSums total{};
      if (group <= last && visit.measures) {
        terms = shared_.terms[peers.begin];
        total = sum_unrolled<2>(peers.begin + member, peers.end, team,
                                [&](int c) { return by_channel[c]; });
      } else if (group <= last) {
        terms = pass_.template begin<DTypes>(t_, group, {false, true});
        total = pass_.total_of(t_.sample, group, member, team);
      }
      total = team_total(total, team);
      __syncwarp();
      if (group > last) continue;
      if (!visit.writes) {
        if (member == 0) pass_.note_group(t_, group, total, terms.mean);
        continue;
      }
      const auto complete = pass_.conclude(t_, group, total, terms.mean, member == 0);
#pragma unroll 1
      for (int c = peers.begin + member; c < peers.end; c += team) {
        start(c, terms);
        complete(shared_.terms[c]);
      }
    }
  }

  const Direction& pass_;
  const GroupTiling& tiling_;
  const GroupTile t_;
  TileMemory<T>& shared_;
};

}  // namespace optimcore::detail::cuda
