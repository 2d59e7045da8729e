#include "cpu/access.h"
#include "cpu/accumulator.h"
#include "cpu/group_norm.h"
#include "cpu/sigmoid.h"

namespace optimcore::detail::cpu {
namespace OPTIMCORE_ISA {

namespace {

template <class Direction, class Row>
class TileVisitor {
 public:
  OPTIMCORE_KERNEL TileVisitor(const Direction& pass, const Direction& writer, std::uint32_t number)
      : pass_(pass),
        writer_(writer),
        t_(pass.tiling.tile(number)),
        next_(pass.tiling.tile(number + 1).origin) {}

  OPTIMCORE_KERNEL void run(Visit visit) {
    for_groups([&](int group, int begin, int end) {
      ChannelTerms<T> terms = pass_.template begin<T>(t_, group, visit);
      for (int c = begin; c < end; ++c) {
        pass_.read_affine(terms, t_.first_channel + c);
        keep(c, terms);
      }
    });
    for (int lane = 0; lane < V::kCount; ++lane) keep(t_.channels + lane, {});
    if (visit.measures) measure();
    for_groups([&](int group, int begin, int end) {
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
  using T = typename Row::Real;
  using V = Lanes<T>;
  static constexpr int kRoom = kCpuSlab + Floats::kCount;
  using Column = T[kRoom];

  /// The index need not be valid.
  OPTIMCORE_KERNEL void prefetch(int operand, std::int64_t index) const {
    const auto address =
        reinterpret_cast<std::uintptr_t>(pass_.item.data[operand]) + index * Row::kBytes;
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    __builtin_prefetch(reinterpret_cast<void*>(address), 0, 2);
  }
  OPTIMCORE_KERNEL void prefetch(std::int64_t index) const {
    prefetch(kInput, index);
    if (Direction::kBackward) prefetch(kUpstream, index);
  }

  template <class Use>
  OPTIMCORE_KERNEL void for_groups(Use use) const {
    const GroupTiling& tiling = pass_.tiling;
    for (int group = t_.first_channel / tiling.per_group, c = 0; c < t_.channels; ++group) {
      const auto channels = tiling.within(t_, group);
      use(group, channels.begin, c = channels.end);
    }
  }

  OPTIMCORE_KERNEL void keep(int c, const ChannelTerms<T>& terms) {
    terms_.mean[c] = terms.mean;
    terms_.rstd[c] = terms.rstd;
    terms_.weight[c] = terms.weight;
    terms_.bias[c] = terms.bias;
    terms_.mean_gradient[c] = terms.mean_gradient;
    terms_.mean_product[c] = terms.mean_product;
  }

  /// Calls `use(access, offset)` for each register of a run of elements.
  template <class Use>
  OPTIMCORE_KERNEL void along(std::int64_t first, int count, Use use) const {
    int i = 0;
    for (const int whole = pass_.item.dense ? count - V::kCount : -1; i <= whole; i += V::kCount) {
      use(Access<Row, kGroupNormOperands, true>{pass_.item, nullptr, first + i, V::kCount}, i);
    }
    for (; i < count; i += V::kCount) {
      use(Access<Row, kGroupNormOperands, false>{pass_.item, pass_.walks, first + i,
                                                 count - i < V::kCount ? count - i : V::kCount},
          i);
    }
  }

  /// Channels first: calls `use(access, terms)` along one channel.
  template <class Use>
  OPTIMCORE_KERNEL void along_channel(int c, Use use) const {
    const auto terms =
        ChannelTerms<V>::template from<Column>([&](auto term) { return V((terms_.*term)[c]); });
    along(t_.origin + c * pass_.tiling.positions, t_.positions,
          [&](const auto& at, int) { use(at, terms); });
  }

  /// Channels last: calls `use(channel, down)` for each register of channels in each band of
  /// positions. `down(f)` calls `f(access, terms)` at each position of the band.
  template <class Use>
  OPTIMCORE_KERNEL void across_channels(Use use) const {
    constexpr int kBand = Direction::kBackward ? 1 : 4;  // Backward has enough streams as it is.
    const std::int64_t pitch = pass_.tiling.channels;
    for (int position = 0; position < t_.positions; position += kBand) {
      const int rows = t_.positions - position < kBand ? t_.positions - position : kBand;
      along(t_.origin + position * pitch, t_.channels, [&]<class At>(const At& at, int c) {
        const auto terms = ChannelTerms<V>::template from<Column>(
            [&](auto term) { return V::at(terms_.*term + c); });
        use(c, [&](auto f) {
          for (int row = 0; row < rows; ++row) {
            // The hardware does not follow so many interleaved rows.
            const std::int64_t next = at.index + (row + kBand) * pitch;
            if (kBand > 1) prefetch(kInput, next);
            if (kBand > 1) prefetch(kOutput, next);
            f(At{at.item, at.walks, at.index + row * pitch, at.live}, terms);
          }
        });
      });
    }
  }

  OPTIMCORE_KERNEL void measure() {
    const auto into = [&](auto& first, auto& second) {
      return [&](const auto& at, const ChannelTerms<V>& terms) {
        const auto values = pass_.measure(at, terms);
        if (Direction::kBackward && pass_.silu != writer_.silu) at.write(kOutput, values[0]);
        first.add(values[0]);
        second.add(values[1]);
      };
    };
    if (pass_.tiling.channels_last) {
      for (int c = 0; c < t_.channels + V::kCount; ++c) first_[c] = second_[c] = 0;
      across_channels([&](int c, auto down) {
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
      along_channel(c, into(first, second));
      first_[c] = first.total();
      second_[c] = second.total();
    }
  }

  /// A tile that was just read leaves memory idle, so the one that follows it is asked for.
  OPTIMCORE_KERNEL void write(bool cached) const {
    const auto use = [&]<class At>(const At& at, const ChannelTerms<V>& terms) {
      if (cached) prefetch(at.index + next_ - t_.origin);
      writer_.write(At{writer_.item, at.walks, at.index, at.live}, terms);
    };
    if (pass_.tiling.channels_last) {
      across_channels([&](int /*c*/, auto down) { down(use); });
    } else {
      for (int c = 0; c < t_.channels; ++c) along_channel(c, use);
    }
  }

  // By reference to a local copy, so that the compiler knows that stores do not change it.
  const Direction& pass_;
  const Direction& writer_;  ///< The same, or with the gradient before the activation as its `dy`.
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
  const Direction own = pass;
  Direction writer = pass;
  // Where dx is wide enough it holds that gradient between the passes, which saves a sigmoid.
  if (Direction::kBackward && own.item.dense && own.item.data[kOutput] != nullptr &&
      size_of(own.item.dtype[kOutput]) > 2) {
    writer.item.data[kUpstream] = own.silu ? own.item.data[kOutput] : own.item.data[kUpstream];
    writer.silu = false;
  }
  with_uniform_row(own.item.dtype[kInput], [&]<class Row>(Row) {
    for (std::uint32_t tile = begin; tile < end; ++tile)
      OPTIMCORE_ISA::TileVisitor<Direction, Row>(own, writer, tile).run(visit);
  });
}

template void visit_tiles<Isa::OPTIMCORE_ISA>(const GroupNormForward&, Visit, uint32_t, uint32_t);
template void visit_tiles<Isa::OPTIMCORE_ISA>(const GroupNormBackward&, Visit, uint32_t, uint32_t);

}  // namespace optimcore::detail::cpu
