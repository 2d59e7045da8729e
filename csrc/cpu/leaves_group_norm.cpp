#include "cpu/access.h"
#include "cpu/accumulator.h"
#include "cpu/group_norm.h"
#include "kernels/math.h"

namespace optimcore::detail::cpu {
namespace OPTIMCORE_ISA {

template <class T>
OPTIMCORE_KERNEL Lanes<T> sigmoid(Lanes<T> z) {
  return T(1) / (T(1) + exponential<T>(T(0) - z));
}

namespace {

template <class Direction, class Row>
class TileVisitor {
 public:
  OPTIMCORE_KERNEL TileVisitor(const Direction& pass, std::uint32_t number)
      : pass_(pass), t_(pass.tiling.tile(number)) {}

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
    if (visit.writes) write();
  }

 private:
  using T = typename Row::Real;
  using V = Lanes<T>;
  static constexpr int kRoom = kCpuSlab + Floats::kCount;
  using Column = T[kRoom];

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

  /// Channels last: the same across the channels at one position.
  template <class Use>
  OPTIMCORE_KERNEL void across_channels(std::int64_t position, Use use) const {
    along(t_.origin + position * pass_.tiling.channels, t_.channels, [&](const auto& at, int c) {
      use(at, ChannelTerms<V>::template from<Column>(
                  [&](auto term) { return V::at(terms_.*term + c); }));
    });
  }

  OPTIMCORE_KERNEL void measure() {
    const auto into = [&](auto& first, auto& second) {
      return [&](const auto& at, const ChannelTerms<V>& terms) {
        const auto values = pass_.measure(at, terms);
        first.add(values[0]);
        second.add(values[1]);
      };
    };
    if (pass_.tiling.channels_last) {
      for (int c = 0; c < t_.channels + V::kCount; ++c) first_[c] = second_[c] = 0;
      for (int position = 0; position < t_.positions; ++position) {
        Lanewise<Sum> first{first_};
        Lanewise<typename Direction::SecondReducer> second{second_};
        across_channels(position, into(first, second));
      }
      return;
    }
    for (int c = 0; c < t_.channels; ++c) {
      Accumulator<Sum> first;
      Accumulator<typename Direction::SecondReducer> second;
      along_channel(c, into(first, second));
      first_[c] = first.total();
      second_[c] = second.total();
    }
  }

  OPTIMCORE_KERNEL void write() const {
    const auto use = [&](const auto& at, const ChannelTerms<V>& terms) { pass_.write(at, terms); };
    if (pass_.tiling.channels_last) {
      for (int position = 0; position < t_.positions; ++position) across_channels(position, use);
    } else {
      for (int c = 0; c < t_.channels; ++c) along_channel(c, use);
    }
  }

  // By reference to a local copy, so that the compiler knows that stores do not change it.
  const Direction& pass_;
  const GroupTile t_;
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
  with_uniform_row(own.item.dtype[kInput], [&]<class Row>(Row) {
    for (std::uint32_t tile = begin; tile < end; ++tile)
      OPTIMCORE_ISA::TileVisitor<Direction, Row>(own, tile).run(visit);
  });
}

template void visit_tiles<Isa::OPTIMCORE_ISA>(const GroupNormForward&, Visit, uint32_t, uint32_t);
template void visit_tiles<Isa::OPTIMCORE_ISA>(const GroupNormBackward&, Visit, uint32_t, uint32_t);

}  // namespace optimcore::detail::cpu
