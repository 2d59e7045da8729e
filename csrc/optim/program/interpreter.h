// Running a pass over one chunk, on either backend's machine. Beside `calculate`'s needs it has:
//
//   open(operands), move_to(walk, batch)     the tensor, and the batch within it
//   begin(i)                                 before each instruction
//   load(operand, f), store(f)               through an accessor: result = f(at), and f(at, x)
//   gather(find), scatter(find)              the same for an array, by the `Stretch` at each index
//   fill(z, value), update<n>(z, pad, f)     f(held, x) changes the n registers from z on
//   reduce(z, segments, is_max, put)         put(j, result) for each segment of register z, or of x
//   clear_sum(z), add<R>(z), save_sum(z, p)  an accumulator that lies in register z
//   tally(), save_tally(first, second)       as in backend/kernel.h
//   is_leader()                              true for one of the threads that share the chunk
#pragma once

#include "optim/program/arithmetic.h"
#include "optim/program/tables.h"

namespace optimcore::detail::program {

/// The next `length` numbers of a batch are at `data`, or with `is_repeated` all equal to `*data`.
template <class T>
struct Stretch {
  T* data;
  std::int64_t length;
  bool is_repeated;
};

/// Segment `j` has `length` numbers of a register, `stride` apart.
struct Segments {
  int count, length, stride;

  OPTIMCORE_DEVICE_INLINE int first(int j) const {
    return stride == 1 ? j * length : j / stride * stride * length + j % stride;
  }
};

/// What a machine needs to reach one tensor.
struct Operands {
  const TensorEntry<kOperands>* entry;
  const std::int64_t* stride_table;
  bool has_vectors;
};

template <class Policy, class Machine>
class ChunkInterpreter {
  using Real = typename Machine::Real;
  using V = typename Machine::V;
  static constexpr int kBatch = kRegisterBytes / sizeof(Real);
  static constexpr Real kLowest = -kInfinity;

 public:
  OPTIMCORE_DEVICE_INLINE ChunkInterpreter(const ProgramPass& pass, Machine& machine,
                                           std::uint32_t member, std::uint32_t chunk)
      : p_(pass),
        m_(machine),
        member_(member),
        entry_(pass.team.members[member].entry),
        chunk_(chunk) {}

  OPTIMCORE_DEVICE_INLINE void run() {
    if (p_.team.coefficients[entry_].idle) return leave_idle();
    const Member own = p_.team.members[member_];
    const Operands operands{
        p_.pass.entries + entry_, p_.pass.stride_table,
        p_.is_over_elements && (p_.has_arrays ? own.has_vector_rows : own.has_vectors)};
    m_.open(operands, p_.team.template scalars_of<Real>(member_));
    const std::uint32_t number = chunk_ - p_.pass.first_chunk[member_];
    walk_ = p_.is_tiled ? view().tile(number) : view().chunk(number, kBatch, p_.batches_in_chunk);
    OPTIMCORE_NO_UNROLL
    for (int k = 0; k < p_.reductions.count; ++k) start(p_.reductions.list[k]);
    OPTIMCORE_NO_UNROLL
    for (batch_ = 0; batch_ < walk_.batches; ++batch_) {
      m_.move_to(walk_, batch_);
      OPTIMCORE_NO_UNROLL
      for (int k = 0; k < p_.length; ++k) {
        const Instruction& i = p_.code[k];
        m_.begin(i);
        calculate(m_, i, [&]() OPTIMCORE_INLINED { access(i); });
      }
    }
    OPTIMCORE_NO_UNROLL
    for (int k = 0; k < p_.reductions.count; ++k) conclude(p_.reductions.list[k], k);
    if (p_.pass.tallies[0] != nullptr)
      m_.save_tally(p_.pass.tallies[0] + chunk_, p_.pass.tallies[1] + chunk_);
  }

 private:
  OPTIMCORE_DEVICE_INLINE const View& view() const { return p_.views[member_]; }

  OPTIMCORE_DEVICE_INLINE Real* array(int k, bool of_elements = false) const {
    return p_.team.template array<Real>(member_, k, of_elements);
  }

  OPTIMCORE_DEVICE_INLINE const auto& coefficients() const {
    return p_.team.coefficients[entry_].values.template as<Real>();
  }

  template <class At>
  OPTIMCORE_DEVICE_INLINE auto stored(const At& at) const {
    if constexpr (Policy::kIsCompressed) {
      return p_.compressed[entry_].on(at);
    } else {
      return FullPrecision{}.on(at);
    }
  }

  OPTIMCORE_DEVICE_INLINE void leave_idle() const {
    if (p_.pass.tallies[0] != nullptr && m_.is_leader())
      p_.pass.tallies[0][chunk_] = p_.pass.tallies[1][chunk_] = kIdleTally;
  }

  OPTIMCORE_DEVICE_INLINE void access(const Instruction& i) {
    const bool is_square = Policy::kIsCompressed && i.z != 0;
    switch (i.op) {
      case Op::weight:
        return m_.load(kWeight,
                       [](const auto& at) OPTIMCORE_INLINED { return load_any_weight(at); });
      case Op::gradient:
        return m_.load(kGrad, [grad = coefficients().grad](const auto& at)
                                  OPTIMCORE_INLINED { return grad.times(load(at, kGrad)); });
      case Op::load_moment:
        return m_.load(kMoment + i.y, [&](const auto& at) OPTIMCORE_INLINED {
          const auto from = stored(at);
          return is_square ? from.template moment<true>(i.y) : from.template moment<false>(i.y);
        });
      case Op::store_moment:
        return m_.store([&](const auto& at, auto x) OPTIMCORE_INLINED {
          const auto to = stored(at);
          is_square ? to.template set_moment<true>(i.y, x) : to.template set_moment<false>(i.y, x);
        });
      case Op::finish:
        return m_.store([&, share = coefficients().average_share](const auto& at, auto step)
                            OPTIMCORE_INLINED {
                              const auto to = stored(at);
                              move_weight<Interpreted>(to, to.weight(), step, share, m_.tally());
                            });
      case Op::load:
      case Op::load_by_row:
      case Op::load_by_column:
      case Op::load_by_matrix: return m_.gather(finder(i));
      case Op::store: return m_.scatter(finder(i));
      case Op::sum: return m_.template add<Sum>(i.z);
      case Op::sum_squares: return m_.template add<SumSquares>(i.z);
      case Op::max:
      case Op::column_max:
        return m_.template update<1>(
            i.z, kLowest, [](V* most, V x) OPTIMCORE_INLINED { *most = maximum(*most, x); });
      case Op::column_sum:
        return m_.template update<2>(i.z, 0, [](V* held, V x) OPTIMCORE_INLINED {
          V &sum = held[0], &error = held[1];
          // Knuth's two-sum, which finds an addition's rounding error.
          const V next = sum + x, taken = next - sum;
          error = error + ((sum - (next - taken)) + (x - taken));
          sum = next;
        });
      case Op::row_sum:
      case Op::row_max: {
        Real* out = array(i.y) + walk_.row_partials + std::int64_t{batch_} * walk_.rows_in_matrix;
        const int rows = m_.length() == walk_.width ? 1 : m_.length() / walk_.width;
        return m_.reduce(kLast, {rows, walk_.width, 1}, i.op == Op::row_max,
                         [out](int j, Real result) OPTIMCORE_INLINED { out[j] = result; });
      }
      default: __builtin_unreachable();  // `validate` has seen to that.
    }
  }

  /// Gives the stretch of an array that starts at an index of this pass. Its caller may know that
  /// the pass goes through the tensor in row-major order.
  OPTIMCORE_DEVICE_INLINE auto finder(const Instruction& i) const {
    const bool is_alike = i.op == Op::load || i.op == Op::store;
    return [this, is_alike, op = i.op, &v = view(),
            data = array(i.y, is_alike && p_.is_over_elements)](
               std::int64_t index, bool is_row_major = false) OPTIMCORE_INLINED -> Stretch<Real> {
      const std::uint32_t strides_at = !is_row_major && p_.is_over_elements && !p_.is_tiled
                                           ? p_.team.members[member_].index_strides_at
                                           : 0;
      if (strides_at != 0) index = Machine::offset_in(p_.pass.stride_table + strides_at, index);
      if (is_alike) return {data + index, strides_at != 0 ? 1 : kBatch, false};
      const auto [row, column] = divide(index, v.columns, v.by_columns);
      const std::int64_t length = strides_at != 0 ? 1 : v.columns - column;
      if (op == Op::load_by_row) return {data + row, length, true};
      const std::int64_t matrix = v.matrices == 1 ? 0 : divide(row, v.rows, v.by_rows).row;
      if (op == Op::load_by_matrix) return {data + matrix, length, true};
      return {data + matrix * v.columns + column, length, false};
    };
  }

  OPTIMCORE_DEVICE_INLINE void start(Instruction i) {
    if (i.op == Op::sum || i.op == Op::sum_squares) return m_.clear_sum(i.z);
    if (is_along_rows(i.op)) return;
    m_.fill(i.z, is_max(i.op) ? kLowest : 0);
    if (i.op == Op::column_sum) m_.fill(i.z + 1, 0);
  }

  OPTIMCORE_DEVICE_INLINE void conclude(Instruction i, int k) {
    if (is_along_rows(i.op)) return;
    double* total = p_.reductions.of_chunks + std::size_t{p_.pass.chunk_count} * k + chunk_;
    if (i.op == Op::sum || i.op == Op::sum_squares) return m_.save_sum(i.z, total);
    if (i.op == Op::column_sum) {
      m_.template update<2>(i.z, 0, [](V* held, V /*x*/) OPTIMCORE_INLINED {
        held[0] = select(abs(held[0]) < V(Real(kInfinity)), held[0] + held[1], held[0]);
      });
    }
    const bool is_whole = i.op == Op::max;
    Real* out = is_whole ? nullptr : array(i.y) + walk_.column_partials;
    const Segments segments =
        is_whole ? Segments{1, kBatch, 1}
                 : Segments{walk_.matrices * walk_.width, walk_.rows_in_matrix, walk_.width};
    m_.reduce(i.z, segments, is_max(i.op), [=](int j, Real result) OPTIMCORE_INLINED {
      is_whole ? void(*total = result) : void(out[j] = result);
    });
  }

  const ProgramPass& p_;
  Machine& m_;
  std::uint32_t member_, entry_, chunk_;
  Walk walk_{};
  int batch_ = 0;
};

}  // namespace optimcore::detail::program
