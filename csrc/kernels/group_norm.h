// Group norm's arithmetic, in both directions (kernels/group_tiles.h).
#pragma once

#include "kernels/group_tiles.h"
#include "kernels/reducers.h"
#include "kernels/storage.h"

namespace optimcore::detail {

/// A small tensor of rank 1 or 2 and any floating dtype, used a number at a time.
struct Table {
  char* data = nullptr;  ///< Null if it is absent.
  std::int64_t row_stride = 0, stride = 0;
  DType dtype = DType::float32;

  OPTIMCORE_KERNEL char* at(std::int64_t row, int column) const {
    return data + row * row_stride + column * stride;
  }
  /// Of a vector that is float32, or in the dtype of the row's input.
  template <class Row, class T = typename Row::Real>
  OPTIMCORE_KERNEL T get(int column, T otherwise) const {
    if (data == nullptr) return otherwise;
    return dtype == DType::float32
               ? read_as<float>(at(0, column))
               : static_cast<T>(read_at(at(0, column), Row::dtype(kInput, dtype)));
  }
  OPTIMCORE_KERNEL void set(int column, double value) const {
    if (data != nullptr) write_at(at(0, column), dtype, value);
  }
};

/// What the formulas need for one channel of one sample: as numbers, or as lanes of them.
template <class V>
struct ChannelTerms {
  V mean, rstd, weight, bias;
  V mean_gradient, mean_product;  ///< Backward: minus the group's means of the two terms.

  /// The same terms as `f` converts them. It is given a pointer to each member.
  template <class T, class F>
  static OPTIMCORE_KERNEL ChannelTerms from(F f) {
    using S = ChannelTerms<T>;
    return {f(&S::mean), f(&S::rstd),          f(&S::weight),
            f(&S::bias), f(&S::mean_gradient), f(&S::mean_product)};
  }

  /// `rstd` times the weight could leave the range of float32, so they are applied in turn.
  OPTIMCORE_KERNEL auto normalised(const V& x) const { return (x - mean) * rstd; }
  OPTIMCORE_KERNEL auto affine(const V& unit) const { return multiply_add(unit, weight, bias); }
};

/// A GPU thread has this many loads of slots in flight.
inline constexpr int kSlotsAtOnce = 4;

struct GroupNormPass {
  Item<kGroupNormOperands> item;
  const std::int64_t* walks;
  GroupTiling tiling;
  Table weight, bias, mean, rstd;
  double per_element;  ///< One over the size of a group.
  bool silu;
  bool folded;        ///< Whether each group's first slot holds the total of all.
  TwoSums* partials;  ///< By sample, group and slot.

  OPTIMCORE_KERNEL std::int64_t group_number(std::int64_t sample, int group) const {
    return sample * tiling.groups + group;
  }
  OPTIMCORE_KERNEL TwoSums* slots_of(std::int64_t sample, int group) const {
    return partials + group_number(sample, group) * tiling.slots;
  }
  /// Of every `stride`th slot from `first` on.
  OPTIMCORE_KERNEL TwoSums total_of(std::int64_t sample, int group, int first = 0,
                                    int stride = 1) const {
    const TwoSums* slots = slots_of(sample, group);
    const int count = folded ? 1 : tiling.slots_of(group);
    return total_in_batches<kSlotsAtOnce>(first, count, stride,
                                          [&](int slot) { return slots[slot]; });
  }
  template <class Row, class T>
  OPTIMCORE_KERNEL void read_affine(ChannelTerms<T>& terms, int channel) const {
    terms.weight = weight.get<Row>(channel, T{1});
    terms.bias = bias.get<Row>(channel, T{0});
  }
};

/// The sums are of each value's distance from a pivot, its group's first value, and of that
/// distance's square. A large mean then costs the variance nothing.
struct GroupNormForward : GroupNormPass {
  using SecondReducer = Squares;
  static constexpr bool kBackward = false;

  double eps;
  double* pivots;  ///< Kept between visits, because the input may be overwritten.

  /// What is known of a group before it is measured. The pivot stands in for the mean.
  template <class Row, class T = typename Row::Real>
  OPTIMCORE_KERNEL ChannelTerms<T> begin(const GroupTile& t, int group, Visit visit) const {
    ChannelTerms<T> terms{};
    if (!visit.measures) {
      terms.mean = static_cast<T>(pivots[group_number(t.sample, group)]);
    } else if (item.count > 0) {
      const std::int64_t first = tiling.start_of(t.sample, group * tiling.per_group);
      const std::int64_t* walk = walk_of(item, walks, kInput);
      const DType dtype = Row::dtype(kInput, item.dtype[kInput]);
      const std::int64_t offset = walk != nullptr ? offset_in(walk, first) : first * size_of(dtype);
      terms.mean = static_cast<T>(read_at(item.data[kInput] + offset, dtype));
    }
    return terms;
  }

  template <class T>
  OPTIMCORE_KERNEL TwoSums note_channel(const GroupTile& /*t*/, int /*channel*/, TwoSums sums,
                                        T /*weight*/) const {
    return sums;
  }
  template <class T>
  OPTIMCORE_KERNEL void note_group(const GroupTile& t, int group, TwoSums sums, T pivot) const {
    const int slot = tiling.slot_of(t, group);
    slots_of(t.sample, group)[slot] = sums;
    if (slot == 0) pivots[group_number(t.sample, group)] = pivot;
  }

  /// Returns what completes the terms of each of the group's channels. One caller `leads`.
  template <class T>
  OPTIMCORE_KERNEL auto conclude(const GroupTile& t, int group, TwoSums total, T pivot,
                                 bool leads) const {
    const double shift = total.first * per_element;
    const double variance = maximum(total.second * per_element - shift * shift, 0.0);
    const double centre = pivot + shift;
    const double scale = reciprocal_root(variance + eps);
    if (leads && mean.data != nullptr && tiling.slot_of(t, group) == 0) {
      write_as(mean.at(t.sample, group), static_cast<T>(centre));
      write_as(rstd.at(t.sample, group), static_cast<T>(scale));
    }
    // What rounding takes from the mean goes into the bias.
    const T lost = static_cast<T>((static_cast<T>(centre) - centre) * scale);
    return [centre = static_cast<T>(centre), scale = static_cast<T>(scale),
            lost](ChannelTerms<T>& terms) {
      terms.mean = centre;
      terms.bias += lost * terms.weight;
      terms.rstd = scale;
    };
  }

  template <class At, class V = typename At::V>
  OPTIMCORE_KERNEL std::array<V, 2> measure(const At& at, const ChannelTerms<V>& c) const {
    const V distance = at.without_padding(load(at, kInput) - c.mean);
    return {distance, distance};
  }

  template <class At, class V = typename At::V>
  OPTIMCORE_KERNEL void write(const At& at, const ChannelTerms<V>& c) const {
    V z = c.affine(c.normalised(load(at, kInput)));
    if (silu) z = z * sigmoid(z);
    store(at, kOutput, z);
  }
};

/// The sums are of the gradient before the activation, and of its product with the normalised
/// input.
struct GroupNormBackward : GroupNormPass {
  using SecondReducer = Sum;
  static constexpr bool kBackward = true;

  TwoSums* channel_sums;  ///< By sample, span and channel. Null if neither table below is wanted.
  Table dweight, dbias;

  template <class Row, class T = typename Row::Real>
  OPTIMCORE_KERNEL ChannelTerms<T> begin(const GroupTile& t, int group, Visit /*visit*/) const {
    ChannelTerms<T> terms{};
    terms.mean = read_as<T>(mean.at(t.sample, group));
    terms.rstd = read_as<T>(rstd.at(t.sample, group));
    return terms;
  }

  /// Returns the channel's part in its group's sums.
  template <class T>
  OPTIMCORE_KERNEL TwoSums note_channel(const GroupTile& t, int channel, TwoSums sums,
                                        T factor) const {
    if (channel_sums != nullptr)
      channel_sums[(t.sample * tiling.spans + t.span) * tiling.channels + channel] = sums;
    return {sums.first * factor, sums.second * factor};
  }
  template <class T>
  OPTIMCORE_KERNEL void note_group(const GroupTile& t, int group, TwoSums sums, T /*mean*/) const {
    slots_of(t.sample, group)[tiling.slot_of(t, group)] = sums;
  }

  template <class T>
  OPTIMCORE_KERNEL auto conclude(const GroupTile& /*t*/, int /*group*/, TwoSums total, T /*mean*/,
                                 bool /*leads*/) const {
    return [first = static_cast<T>(-total.first * per_element),
            second = static_cast<T>(-total.second * per_element)](ChannelTerms<T>& terms) {
      terms.mean_gradient = first;
      terms.mean_product = second;
    };
  }

  OPTIMCORE_KERNEL void report_channel(int channel, TwoSums total) const {
    dbias.set(channel, total.first);
    dweight.set(channel, total.second);
  }

  template <class At, class V = typename At::V>
  OPTIMCORE_KERNEL std::array<V, 2> measure(const At& at, const ChannelTerms<V>& c) const {
    const auto [dz, unit] = unwind(at, c);
    return {at.without_padding(dz), at.without_padding(dz * unit)};
  }

  template <class At, class V = typename At::V>
  OPTIMCORE_KERNEL void write(const At& at, const ChannelTerms<V>& c) const {
    const auto [dz, unit] = unwind(at, c);
    const V correction = multiply_add(unit, c.mean_product, c.mean_gradient);
    store(at, kOutput, multiply_add(c.weight, dz, correction) * c.rstd);
  }

 private:
  /// The gradient before the activation, and the normalised input.
  template <class At, class V>
  OPTIMCORE_KERNEL std::array<V, 2> unwind(const At& at, const ChannelTerms<V>& c) const {
    const V x = load(at, kInput);
    const V dy = load(at, kUpstream);
    const V unit = c.normalised(x);
    if (!silu) return {dy, unit};
    const V z = c.affine(unit);
    const V s = sigmoid(z);
    return {dy * multiply_add(z * s, V(1) - s, s), unit};
  }
};

}  // namespace optimcore::detail
