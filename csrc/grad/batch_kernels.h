// Gradients that come one for each example or micro-batch. As a matrix, a batch has an example in
// each row.
#pragma once

#include "grad/unit_kernels.h"

namespace optimcore::detail {

/// Turns the norms of each layer's examples into factors, for the examples as wholes or for each
/// layer's part of them. An example that is not finite gets zero.
struct ExampleFactors : Decision {
  const double* norms;
  std::uint32_t batch;
  std::uint32_t joined_layers;  ///< How many layers make one norm: all, or one.
  Scalar limit;
  const double* shares;  ///< Of the limit, for each layer if they are clipped apart.
  Output norms_out;
  PerUnit factors;
  bool rounds_shares = false;  ///< The layers are clipped apart, and computed in float32.

  /// A limit of √2 in float32, shared by two layers, should give each exactly 1. Rounding it down
  /// must not clip an example that is within it.
  OPTIMCORE_DEVICE_INLINE double own_limit(std::uint32_t layer, double norm) const {
    const double exact = read(limit) * shares[layer];
    const bool is_in_range = exact > 1e-37 && exact < 1e38;
    return rounds_shares && is_in_range && norm > exact ? static_cast<float>(exact) : exact;
  }

  OPTIMCORE_DEVICE_INLINE void operator()(double /*total*/, std::uint32_t entry) const {
    double squares = 0;
    for (std::size_t layer = 0; layer < joined_layers; ++layer) {
      const double part = norms[layer * batch + entry];
      squares += part * part;
    }
    const double norm = sqrt(squares);
    norms_out.write(norm, entry);
    factors.set_factor(entry,
                       is_finite(norm) ? clip_factor(norm, own_limit(entry / batch, norm)) : 0);
  }
};

struct CountClipped : Decision {
  const double* factors;
  std::size_t batch;
  std::int64_t* const* counts;

  OPTIMCORE_DEVICE_INLINE void operator()(double /*total*/, std::uint32_t layer) const {
    std::int64_t count = 0;
    for (std::size_t i = 0; i < batch; ++i) {
      count += static_cast<float>(factors[layer * batch + i]) < 1 ? 1 : 0;
    }
    *counts[layer] = count;
  }
};

/// Adds up the examples, each times its factor if there are any.
struct SumExamples : Kernel {
  using Reducer = Sum;
  static constexpr int kOperands = kPair;
  static constexpr int kSums = 1;

  const Matrix* matrices;
  PerUnit factors;
  std::size_t factors_per_layer;  ///< Zero if all layers have the same.
  bool has_factors;
  double scale;
  const TensorEntry<1>* outputs;
  const std::int64_t* output_stride_table;

  template <class T>
  OPTIMCORE_DEVICE_INLINE Spreader<T> constants(std::uint32_t entry) const {
    return {matrices[entry], factors.from<T>(entry * factors_per_layer)};
  }

  template <class At, class Constants, class Accumulators>
  OPTIMCORE_DEVICE_INLINE void operator()(const At& at, const Constants& c,
                                          Accumulators& sums) const {
    using T = typename At::Real;
    const auto g = load(at, 0);
    if (!has_factors) return sums[0].add(g);
    const auto factor = at.spread(c.values, c.matrix, false);
    sums[0].add(select(factor == T(0), factor, times_kept<T>(g, factor)));
  }

  OPTIMCORE_DEVICE_INLINE auto finisher(std::uint32_t entry) const {
    const TensorEntry<1>& output = outputs[entry];
    const bool wide = output.dtype[0] == DType::float64;
    const std::int64_t* strides = strides_of(output, output_stride_table, 0);
    const Output out{output.data[0], strides != nullptr ? 1 : wide ? 8 : 4, wide};
    return [out, strides, scale = scale](std::int64_t unit, const auto& totals) {
      out.write(totals[0] * scale, strides != nullptr ? offset_in(strides, unit) : unit);
    };
  }
};

/// Adds a multiple of the second operand to the first.
struct Accumulate : Kernel {
  static constexpr int kOperands = kPair;
  static constexpr int kDepth = 2;

  double weight;

  template <class At>
  OPTIMCORE_DEVICE_INLINE void operator()(const At& at, Nothing /*constants*/) const {
    const auto sum = at.read(0);
    at.write(0, sum + static_cast<typename At::Real>(weight) * load(at, 1));
  }
};

}  // namespace optimcore::detail
