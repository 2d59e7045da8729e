// Group norm's arithmetic, in both directions (group_norm/tiles.h).
#pragma once

#include "backend/load_store.h"
#include "backend/reducers.h"
#include "group_norm/tiles.h"

namespace optimcore::detail {

/// A small tensor of rank 1 or 2 and any floating dtype, used a number at a time.
struct Table {
  char* data = nullptr;  ///< Null if it is absent.
  std::int64_t row_stride = 0, stride = 0;
  DType dtype = DType::float32;

  OPTIMCORE_DEVICE_INLINE char* at(std::int64_t row, int column) const {
    return data + row * row_stride + column * stride;
  }
  /// Of a vector that is float32, or in the dtype of the input.
  template <class DTypes, class T = typename DTypes::Real>
  OPTIMCORE_DEVICE_INLINE T get(int column, T otherwise) const {
    if (data == nullptr) return otherwise;
    return dtype == DType::float32
               ? read_as<float>(at(0, column))
               : static_cast<T>(read_at(at(0, column), DTypes::dtype(kInput, dtype)));
  }
  OPTIMCORE_DEVICE_INLINE void set(int column, double value) const {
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
  static OPTIMCORE_DEVICE_INLINE ChannelTerms from(F f) {
    using S = ChannelTerms<T>;
    return {f(&S::mean), f(&S::rstd),          f(&S::weight),
            f(&S::bias), f(&S::mean_gradient), f(&S::mean_product)};
  }

  /// `rstd` times the weight could leave the range of float32, so they are applied in turn.
  OPTIMCORE_DEVICE_INLINE auto normalised(const V& x) const { return (x - mean) * rstd; }
  OPTIMCORE_DEVICE_INLINE auto affine(const V& unit) const {
    return multiply_add(unit, weight, bias);
  }
};

/// A GPU thread has this many loads of partial sums in flight.
inline constexpr int kPartialsInFlight = 4;

struct GroupNormPass {
  TensorEntry<kGroupNormOperands> entry;
  const std::int64_t* stride_table;
  GroupTiling tiling;
  Table weight, bias, mean, rstd;
  double per_element;  ///< One over the size of a group.
  bool silu;
  bool reduced;       ///< Whether each group's first partial sum holds the total of all.
  TwoSums* partials;  ///< By sample, group and tile.

  OPTIMCORE_DEVICE_INLINE std::int64_t group_number(std::int64_t sample, int group) const {
    return sample * tiling.groups + group;
  }
  OPTIMCORE_DEVICE_INLINE TwoSums* partials_of(std::int64_t sample, int group) const {
    return partials + group_number(sample, group) * tiling.max_partials;
  }
  /// Of every `stride`th partial sum from `first` on.
  OPTIMCORE_DEVICE_INLINE TwoSums total_of(std::int64_t sample, int group, int first = 0,
                                           int stride = 1) const {
    const TwoSums* group_partials = partials_of(sample, group);
    const int count = reduced ? 1 : tiling.partials_of(group);
    return sum_unrolled<kPartialsInFlight>(first, count, stride,
                                           [&](int partial) { return group_partials[partial]; });
  }
  template <class DTypes, class T>
  OPTIMCORE_DEVICE_INLINE void read_affine(ChannelTerms<T>& terms, int channel) const {
    terms.weight = weight.get<DTypes>(channel, T{1});
    terms.bias = bias.get<DTypes>(channel, T{0});
  }
};

/// The sums are of each value's distance from a pivot, its group's first value, and of that
/// distance's square. A large mean then costs the variance nothing.
struct GroupNormForward : GroupNormPass {
  using SecondReducer = SumSquares;
  static constexpr bool kBackward = false;

  double eps;
  double* pivots;  ///< Kept between visits, because the input may be overwritten.

  /// What is known of a group before it is measured. The pivot stands in for the mean.
  template <class DTypes, class T = typename DTypes::Real>
  OPTIMCORE_DEVICE_INLINE ChannelTerms<T> begin(const GroupTile& t, int group, Visit visit) const {
    ChannelTerms<T> terms{};
    if (!visit.measures) {
      terms.mean = static_cast<T>(pivots[group_number(t.sample, group)]);
    } else if (entry.count > 0) {
      const std::int64_t first = tiling.start_of(t.sample, group * tiling.per_group);
      const std::int64_t* strides = strides_of(entry, stride_table, kInput);
      const DType dtype = DTypes::dtype(kInput, entry.dtype[kInput]);
      const std::int64_t offset =
          strides != nullptr ? offset_in(strides, first) : first * size_of(dtype);
      terms.mean = static_cast<T>(read_at(entry.data[kInput] + offset, dtype));
    }
    return terms;
  }

  template <class T>
  OPTIMCORE_DEVICE_INLINE TwoSums note_channel(const GroupTile& /*t*/, int /*channel*/,
                                               TwoSums sums, T /*weight*/) const {
    return sums;
  }
  template <class T>
  OPTIMCORE_DEVICE_INLINE void note_group(const GroupTile& t, int group, TwoSums sums,
                                          T pivot) const {
    const int partial = tiling.partial_of(t, group);
    partials_of(t.sample, group)[partial] = sums;
    if (partial == 0) pivots[group_number(t.sample, group)] = pivot;
  }

  /// Returns what completes the terms of each of the group's channels. One caller `leads`.
  template <class T>
  OPTIMCORE_DEVICE_INLINE auto conclude(const GroupTile& t, int group, TwoSums total, T pivot,
                                        bool leads) const {
    const double shift = total.first * per_element;
    const double variance = maximum(total.second * per_element - shift * shift, 0.0);
    const double centre = pivot + shift;
    const double scale = reciprocal_root(variance + eps);
    if (leads && mean.data != nullptr && tiling.partial_of(t, group) == 0) {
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
  OPTIMCORE_DEVICE_INLINE std::array<V, 2> measure(const At& at, const ChannelTerms<V>& c) const {
    const V distance = at.without_padding(load(at, kInput) - c.mean);
    return {distance, distance};
  }

  template <class At, class V = typename At::V>
  OPTIMCORE_DEVICE_INLINE void write(const At& at, const ChannelTerms<V>& c) const {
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

  template <class DTypes, class T = typename DTypes::Real>
  OPTIMCORE_DEVICE_INLINE ChannelTerms<T> begin(const GroupTile& t, int group,
                                                Visit /*visit*/) const {
    ChannelTerms<T> terms{};
    terms.mean = read_as<T>(mean.at(t.sample, group));
    terms.rstd = read_as<T>(rstd.at(t.sample, group));
    return terms;
  }

  /// Returns the channel's part in its group's sums.
  template <class T>
  OPTIMCORE_DEVICE_INLINE TwoSums note_channel(const GroupTile& t, int channel, TwoSums sums,
                                               T factor) const {
    if (channel_sums != nullptr)
      channel_sums[(t.sample * tiling.spans + t.span) * tiling.channels + channel] = sums;
    return {sums.first * factor, sums.second * factor};
  }
  template <class T>
  OPTIMCORE_DEVICE_INLINE void note_group(const GroupTile& t, int group, TwoSums sums,
                                          T /*mean*/) const {
    partials_of(t.sample, group)[tiling.partial_of(t, group)] = sums;
  }

  template <class T>
  OPTIMCORE_DEVICE_INLINE auto conclude(const GroupTile& /*t*/, int /*group*/, TwoSums total,
                                        T /*mean*/, bool /*leads*/) const {
    return [first = static_cast<T>(-total.first * per_element),
            second = static_cast<T>(-total.second * per_element)](ChannelTerms<T>& terms) {
      terms.mean_gradient = first;
      terms.mean_product = second;
    };
  }

  OPTIMCORE_DEVICE_INLINE void report_channel(int channel, TwoSums total) const {
    dbias.set(channel, total.first);
    dweight.set(channel, total.second);
  }

  template <class At, class V = typename At::V>
  OPTIMCORE_DEVICE_INLINE std::array<V, 2> measure(const At& at, const ChannelTerms<V>& c) const {
    const auto [dz, unit] = unwind(at, c);
    return {at.without_padding(dz), at.without_padding(dz * unit)};
  }

  template <class At, class V = typename At::V>
  OPTIMCORE_DEVICE_INLINE void write(const At& at, const ChannelTerms<V>& c) const {
    const auto [dz, unit] = unwind(at, c);
    const V correction = multiply_add(unit, c.mean_product, c.mean_gradient);
    store(at, kOutput, multiply_add(c.weight, dz, correction) * c.rstd);
  }

 private:
  /// The gradient before the activation, and the normalised input.
  template <class At, class V>
  OPTIMCORE_DEVICE_INLINE std::array<V, 2> unwind(const At& at, const ChannelTerms<V>& c) const {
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
