// Muon's passes around its products. An entry is a *piece*: this rank's part of a job
// (optim/muon/jobs.h), or a fragment of a matrix in a buffer.
#pragma once

#include "grad/unit_kernels.h"
#include "optim/rules/muon.h"
#include "optim/step_kernels.h"

namespace optimcore::detail {

/// After a step's usual operands: where the direction goes, and where it comes back.
inline constexpr int kDirection = kStepOperands<Muon>;
inline constexpr int kResult = kDirection + 1;
inline constexpr int kPieceOperands = kResult + 1;

struct Piece {
  std::uint32_t param;                 ///< Its entry in the tables of `PrepareStep`.
  std::uint32_t first_index = 0;       ///< For rounding noise, from the parameter's own.
  std::uint32_t index_strides_at = 0;  ///< In the pieces' stride table, or zero.
  std::int64_t first_block = 0;        ///< Of int8 momentum.
  double lr_factor = 1;
  double* row_statistics = nullptr;
  // For a piece of the iteration's input: all pieces of its matrix, and that one's scale.
  std::uint32_t first_of_matrix = 0, count_in_matrix = 0;
  double input_scale = 1;  ///< See optim/matrix/newton_schulz.h.
};

/// What `PrepareStep` knows about each piece's parameter.
struct PieceTables {
  const Piece* pieces;
  const std::int64_t* stride_table;
  const ParameterMetadata* params;
  const Muon::Options* groups;
  const TensorCoefficients<Muon>* coefficients;
  const CompressedFor<Muon>* compressed;

  OPTIMCORE_DEVICE_INLINE bool is_idle(std::uint32_t entry) const {
    return coefficients[pieces[entry].param].idle;
  }
  OPTIMCORE_DEVICE_INLINE const Muon::Options& options(std::uint32_t entry) const {
    return groups[params[pieces[entry].param].group];
  }
};

template <class Policy>
struct PieceKernel : Kernel {
  static constexpr int kOperands = kPieceOperands;
  static constexpr int kDepth = Policy::kIsCompressed ? 1 : 2;
  static constexpr std::uint32_t kChunk = Policy::kIsCompressed ? 8192 : 4096;
  static constexpr unsigned kPrefetched = Policy::kIsCompressed ? 1U << kGrad | 1U << kMoment : 0;
  static constexpr Specialize kSpecialize =
      Policy::kIsCompressed ? Specialize::bfloat16 : Specialize::common;

  PieceTables tables;
  const double* normalizers = nullptr;  ///< For each entry, if its direction is to be normalised.

  constexpr bool flushes_subnormals() const { return true; }
  OPTIMCORE_DEVICE_INLINE bool idle(std::uint32_t entry) const { return tables.is_idle(entry); }

  template <class T>
  struct Constants : TensorCoefficients<Muon>::In<T> {
    Policy storage;
    Factor<T> normalizer;
    T lr_factor;
  };

  template <class T>
  OPTIMCORE_DEVICE_INLINE Constants<T> constants(std::uint32_t entry) const {
    const Piece& piece = tables.pieces[entry];
    Constants<T> c{tables.coefficients[piece.param].values.template as<T>(), {}, {}, {}};
    c.normalizer.set(normalizers != nullptr ? normalizers[entry] : 1);
    c.lr_factor = piece.lr_factor;
    if constexpr (Policy::kIsCompressed) {
      c.storage = tables.compressed[piece.param];
      c.storage.scales[0] += piece.first_block;
      c.storage.noise_key = with_first_index(c.storage.noise_key, piece.first_index);
      c.storage.index_strides =
          piece.index_strides_at != 0 ? tables.stride_table + piece.index_strides_at : nullptr;
    }
    return c;
  }

 protected:
  /// A piece without momentum has a finished direction in place of its gradient.
  template <class Accessor, class Moments, class C>
  static OPTIMCORE_DEVICE_INLINE auto direction(const Accessor& stored, Moments& moments,
                                                const C& c) {
    const auto g = load(stored.at, kGrad);
    const auto x = Muon::advance(c.grad.times(g), moments[0], c.rule);
    return stored.at.has(kMoment) ? x : g;
  }
};

/// Sums the direction's squares, and changes nothing.
template <class Policy>
struct MeasureDirection : PieceKernel<Policy> {
  using Reducer = SumSquares;
  static constexpr int kSums = 1;

  template <class At, class Constants, class Accumulators>
  OPTIMCORE_DEVICE_INLINE void operator()(const At& at, const Constants& c,
                                          Accumulators& sums) const {
    const auto stored = c.storage.on(at);
    auto moments = load_moments<Muon>(stored);
    sums[0].add(at.without_padding(this->direction(stored, moments, c)));
  }
};

/// Adds up those sums for each piece's matrix, and finds its normaliser.
struct FindNormalizers : Decision {
  PieceTables tables;
  const double* sums;
  double* normalizers;

  OPTIMCORE_DEVICE_INLINE void operator()(double /*total*/, std::uint32_t entry) const {
    const Piece& piece = tables.pieces[entry];
    double squares = 0;
    for (std::uint32_t k = 0; k < piece.count_in_matrix; ++k)
      squares += sums[piece.first_of_matrix + k];
    const Muon::Options& o = tables.options(entry);
    normalizers[entry] = piece.input_scale * Muon::normalizer(squares, o.eps, o.optax.is_on);
  }
};

/// The same for `orthogonalize`, whose entries are whole matrices. It replaces each sum.
struct FindInputFactors : Decision {
  double eps, input_scale;
  double* sums;

  OPTIMCORE_DEVICE_INLINE void operator()(double /*total*/, std::uint32_t entry) const {
    sums[entry] = input_scale * Muon::normalizer(sums[entry], eps, false);
  }
};

/// Moves the momentum, and writes the direction if that has a place.
template <class Policy>
struct WriteDirection : PieceKernel<Policy> {
  template <class At, class Constants>
  OPTIMCORE_DEVICE_INLINE void operator()(const At& at, const Constants& c) const {
    const auto stored = c.storage.on(at);
    auto moments = load_moments<Muon>(stored);
    const auto x = this->direction(stored, moments, c);
    if (at.has(kDirection)) store(at, kDirection, c.normalizer.times(x));
    store_moments<Muon>(stored, moments);
  }
};

/// Moves the weight along the orthogonalised direction.
template <class Policy>
struct ApplyResult : PieceKernel<Policy> {
  static constexpr unsigned kPrefetched =
      1U << kAverage | (Policy::kIsCompressed ? 1U << kWeight | 1U << kMaster | 1U << kResult : 0);
  static constexpr bool kTallies = true;

  template <class At, class Constants, class Tally>
  OPTIMCORE_DEVICE_INLINE void operator()(const At& at, const Constants& c,
                                          const Tally& tally) const {
    const auto stored = c.storage.on(at);
    const auto x = result(at);
    const auto p = stored.weight();
    move_weight<Muon>(stored, p, Muon::finish(p, c.lr_factor * x, c.rule), c.average_share, tally);
  }

 private:
  /// It has `product_dtype`. `load` would branch on that, and so wait before the next load.
  template <class At>
  static OPTIMCORE_DEVICE_INLINE auto result(const At& at) {
#ifdef __CUDACC__
    if constexpr (!kIsDouble<At>) return at.read_half(kResult);
#endif
    return at.read(kResult);
  }
};

/// Copies the first operand to the second, times its `lr_factor`. A skipped step copies nothing, as
/// another rank may have sent dummy data.
struct CopyPiece : Kernel {
  static constexpr int kOperands = kPair;

  PieceTables tables;

  OPTIMCORE_DEVICE_INLINE bool idle(std::uint32_t entry) const { return tables.is_idle(entry); }

  template <class T>
  OPTIMCORE_DEVICE_INLINE T constants(std::uint32_t entry) const {
    return static_cast<T>(tables.pieces[entry].lr_factor);
  }
  template <class At, class T>
  OPTIMCORE_DEVICE_INLINE void operator()(const At& at, T factor) const {
    store(at, 1, factor * load(at, 0));
  }
};

// NorMuon's three passes. Their entries are stored matrices, whose units are the weights' rows.

/// Moves each row's statistic, and finds its factor.
struct FindRowFactors : MeasureUnits<SumSquares> {
  PieceTables tables;
  const Matrix* matrices;
  PerUnit factors;

  OPTIMCORE_DEVICE_INLINE auto finisher(std::uint32_t entry) const {
    return [this, entry](std::int64_t row, const auto& squares) {
      if (tables.is_idle(entry)) return;
      const Matrix& m = matrices[entry];
      const double mean_square = squares[0] / (m.by_column ? m.rows : m.columns);
      double& v = tables.pieces[entry].row_statistics[row];
      factors.set(m.first_unit + row, Muon::row_factor(tables.options(entry), v, mean_square));
    };
  }
};

/// Sums a matrix's squares without those factors, and with them.
struct MeasureScaledRows : UnitKernel {
  using Reducer = SumSquares;
  static constexpr int kSums = 2;
  static constexpr int kDepth = 2;

  template <class At, class Constants, class Accumulators>
  OPTIMCORE_DEVICE_INLINE void operator()(const At& at, const Constants& c,
                                          Accumulators& sums) const {
    const auto x = load(at, 0);
    sums[0].add(x);
    sums[1].add(x * c.over(at));
  }
};

/// Applies the factors, and restores the matrix's norm.
struct ScaleRows : UnitKernel {
  static constexpr int kDepth = 2;

  const double* sums;

  template <class T>
  OPTIMCORE_DEVICE_INLINE auto constants(std::uint32_t entry) const {
    struct WithRatio : Spreader<T> {
      T ratio;
    };
    const double* pair = sums + 2 * std::size_t{entry};
    const double ratio = pair[1] == 0 ? 0 : sqrt(pair[0] / pair[1]);
    return WithRatio{UnitKernel::constants<T>(entry), static_cast<T>(ratio)};
  }

  template <class At, class Constants>
  OPTIMCORE_DEVICE_INLINE void operator()(const At& at, const Constants& c) const {
    store(at, 0, load(at, 0) * c.over(at) * c.ratio);
  }
};

// Each backend expands this.
// clang-format off
#define OPTIMCORE_MUON_KERNELS                            \
  OPTIMCORE_REDUCE(MeasureDirection<FullPrecision>)       \
  OPTIMCORE_REDUCE(MeasureDirection<CompressedFor<Muon>>) \
  OPTIMCORE_MAP(WriteDirection<FullPrecision>)            \
  OPTIMCORE_MAP(WriteDirection<CompressedFor<Muon>>)      \
  OPTIMCORE_MAP(ApplyResult<FullPrecision>)               \
  OPTIMCORE_MAP(ApplyResult<CompressedFor<Muon>>)         \
  OPTIMCORE_MAP(CopyPiece)                                \
  OPTIMCORE_REDUCE_UNITS(FindRowFactors)                  \
  OPTIMCORE_REDUCE(MeasureScaledRows)                     \
  OPTIMCORE_MAP(ScaleRows)
// clang-format on

}  // namespace optimcore::detail
