#include "backend/cpu/access.h"
#include "backend/cpu/accumulator.h"
#include "group_norm/cpu/driver.h"
#include "group_norm/cpu/sigmoid.h"

namespace optimcore::detail::cpu {
namespace OPTIMCORE_ISA {
namespace {

template <class Direction, class DTypes>
class TileVisitor {
 public:
  OPTIMCORE_DEVICE_INLINE TileVisitor(const Direction& pass, std::uint32_t number)
      : pass_(pass), t_(pass.tiling.tile(number)), next_(pass.tiling.tile(number + 1).origin) {}

  OPTIMCORE_DEVICE_INLINE void run(Visit visit) {
    for_groups([&](int group, int begin, int end) OPTIMCORE_INLINED {
      ChannelTerms<T> terms = pass_.template begin<DTypes>(t_, group, visit);
      for (int c = begin; c < end; ++c) {
        pass_.template read_affine<DTypes>(terms, t_.first_channel + c);
        keep(c, terms);
      }
    });
    for (int lane = 0; lane < V::kCount; ++lane) keep(t_.channels + lane, {});
    if (visit.measures) measure();
    for_groups([&](int group, int begin, int end) OPTIMCORE_INLINED {
      TwoSums total = visit.measures ? TwoSums{} : pass_.total_of(t_.sample, group);
      for (int c = begin; c < end && visit.measures; ++c) {
        total.add(pass_.note_channel(t_, t_.first_channel + c, {first_[c], second_[c]},
                                     terms_.weight[c]));
      }
      if (!visit.writes) return pass_.note_group(t_, group, total, terms_.mean[begin]);
      const auto complete = pass_.conclude(t_, group, total, terms_.mean[begin], true);
      for (int c = begin; c < end; ++c) {
        auto terms =
            ChannelTerms<T>::template from<Column>([&](auto term) { return (terms_.*term)[c]; });
        complete(terms);
        keep(c, terms);
      }
    });
    if (visit.writes) write(visit.measures);
  }

 private:
  using T = typename DTypes::Real;
  using V = Lanes<T>;
  static constexpr int kRoom = kCpuSlab + Floats::kCount;
  using Column = T[kRoom];
  /// Channels last: the positions for which a register of channels is held.
  static constexpr int kBand = 4;

  template <class Use>
  OPTIMCORE_DEVICE_INLINE void for_groups(Use use) const {
    const GroupTiling& tiling = pass_.tiling;
    for (int group = t_.first_channel / tiling.per_group, c = 0; c < t_.channels; ++group) {
      const auto channels = tiling.within(t_, group);
      use(group, channels.begin, c = channels.end);
    }
  }

  OPTIMCORE_DEVICE_INLINE void keep(int c, const ChannelTerms<T>& terms) {
    terms_.mean[c] = terms.mean;
    terms_.rstd[c] = terms.rstd;
    terms_.weight[c] = terms.weight;
    terms_.bias[c] = terms.bias;
    terms_.mean_gradient[c] = terms.mean_gradient;
    terms_.mean_product[c] = terms.mean_product;
  }

  /// Calls `use(access, offset)` for each register of a run of elements.
  template <class Use>
  static OPTIMCORE_DEVICE_INLINE void along(const Direction& pass, std::int64_t first, int count,
                                            std::int64_t ahead, Use use) {
    int i = 0;
    for (const int whole = pass.entry.dense ? count - V::kCount : -1; i <= whole; i += V::kCount) {
      use(Access<DTypes, kGroupNormOperands, true>{pass.entry, nullptr, first + i, V::kCount,
                                                   nullptr, ahead},
          i);
    }
    for (; i < count; i += V::kCount) {
      use(Access<DTypes, kGroupNormOperands, false>{pass.entry, pass.stride_table, first + i,
                                                    count - i < V::kCount ? count - i : V::kCount},
          i);
    }
  }

  /// Channels first: calls `use(access, terms)` along one channel.
  template <class Use>
  OPTIMCORE_DEVICE_INLINE void along_channel(const Direction& pass, int c, Use use) const {
    const auto terms =
        ChannelTerms<V>::template from<Column>([&](auto term) { return V((terms_.*term)[c]); });
    along(pass, t_.origin + c * pass.tiling.positions, t_.positions, kPrefetchDistance,
          [&](const auto& at, int) OPTIMCORE_INLINED { use(at, terms); });
  }

  /// Channels last: calls `use(channel, down)` for each register of channels in each band of
  /// positions. `down(f)` calls `f(access, terms)` at each position of the band.
  template <class Use>
  OPTIMCORE_DEVICE_INLINE void across_channels(const Direction& pass, Use use) const {
    const GroupTile t = t_;
    const std::int64_t pitch = pass.tiling.channels;
    const std::int64_t ahead = (kPrefetchDistance / (kBand * t.channels) + 1) * pitch * kBand;
    for (int position = 0; position < t.positions; position += kBand) {
      const int rows = t.positions - position < kBand ? t.positions - position : kBand;
      along(pass, t.origin + position * pitch, t.channels, ahead,
            [&](auto at, int c) OPTIMCORE_INLINED {
              const auto terms = ChannelTerms<V>::template from<Column>(
                  [&](auto term) { return V::at(terms_.*term + c); });
              use(c, [&](auto f) OPTIMCORE_INLINED {
                for (int row = 0; row < rows; ++row, at.index += pitch) f(at, terms);
              });
            });
    }
  }

  /// Where dx is wide enough it holds the gradient before the activation between the passes, which
  /// saves a sigmoid.
  static OPTIMCORE_DEVICE_INLINE bool keeps_gradient(const Direction& pass) {
    return Direction::kBackward && DTypes::kBytes > 2 && pass.silu && pass.entry.dense &&
           pass.entry.data[kOutput] != nullptr;
  }

  __attribute__((noinline, flatten)) void measure() {
    // A local copy, so that the compiler knows that stores do not change it.
    const Direction pass = pass_;
    const bool keeps = keeps_gradient(pass);
    const auto into = [&](auto& first, auto& second) {
      return [&](const auto& at, const ChannelTerms<V>& terms) OPTIMCORE_INLINED {
        const auto values = pass.measure(at, terms);
        if (keeps) {
          prefetch(pass.entry.data[kOutput], (at.index + at.ahead) * DTypes::kBytes);
          at.write(kOutput, values[0]);
        }
        first.add(values[0]);
        second.add(values[1]);
      };
    };
    if (pass.tiling.channels_last) {
      for (int c = 0; c < t_.channels + V::kCount; ++c) first_[c] = second_[c] = 0;
      across_channels(pass, [&](int c, auto down) OPTIMCORE_INLINED {
        HeldLanewise<Sum, V> first(first_ + c);
        HeldLanewise<typename Direction::SecondReducer, V> second(second_ + c);
        down(into(first, second));
        first.save(first_ + c);
        second.save(second_ + c);
      });
      return;
    }
    for (int c = 0; c < t_.channels; ++c) {
      Accumulator<Sum, 2> first;
      Accumulator<typename Direction::SecondReducer, 2> second;
      along_channel(pass, c, into(first, second));
      first_[c] = first.total();
      second_[c] = second.total();
    }
  }

  /// A tile that is still `cached` leaves memory idle, so the one that follows it is asked for.
  __attribute__((noinline, flatten)) void write(bool cached) const {
    Direction pass = pass_;
    const bool kept = keeps_gradient(pass);
    if (kept) {
      pass.entry.data[kUpstream] = pass.entry.data[kOutput];
      pass.silu = false;
    }
    const std::int64_t to_next = next_ - t_.origin;
    const auto use = [&](auto at, const ChannelTerms<V>& terms) OPTIMCORE_INLINED {
      if (!kept) prefetch(pass.entry.data[kOutput], (at.index + at.ahead) * DTypes::kBytes);
      if (cached && !kept) at.ahead = to_next;
      pass.write(at, terms);
    };
    if (pass.tiling.channels_last) {
      across_channels(pass, [&](int /*c*/, auto down) OPTIMCORE_INLINED { down(use); });
    } else {
      for (int c = 0; c < t_.channels; ++c) along_channel(pass, c, use);
    }
  }

  const Direction& pass_;
  const GroupTile t_;
  const std::int64_t next_;  ///< Where the next tile starts.
  alignas(64) ChannelTerms<Column> terms_;
  alignas(64) double first_[kRoom];
  alignas(64) double second_[kRoom];
};

}  // namespace
}  // namespace OPTIMCORE_ISA

template <Isa kIsa, class Direction>
__attribute__((flatten)) void visit_tiles(const Direction& pass, Visit visit, std::uint32_t begin,
                                          std::uint32_t end) {
  dispatch_uniform_dtype(pass.entry.dtype[kInput], [&]<class DTypes>(DTypes) OPTIMCORE_INLINED {
    for (std::uint32_t tile = begin; tile < end; ++tile)
      OPTIMCORE_ISA::TileVisitor<Direction, DTypes>(pass, tile).run(visit);
  });
}

template void visit_tiles<Isa::OPTIMCORE_ISA>(const GroupNormForward&, Visit, uint32_t, uint32_t);
template void visit_tiles<Isa::OPTIMCORE_ISA>(const GroupNormBackward&, Visit, uint32_t, uint32_t);

}  // namespace optimcore::detail::cpu
