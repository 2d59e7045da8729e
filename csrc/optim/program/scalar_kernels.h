// The work between passes: a program's scalars, and combining the partial results of reductions.
#pragma once

#include "optim/program/arithmetic.h"
#include "optim/program/tables.h"

namespace optimcore::detail::program {

/// For signed values, which `MaxAbs` is not.
struct Max {
  template <class D>
  static OPTIMCORE_DEVICE_INLINE D combine(D a, D b) {
    return maximum(a, b);
  }
};

/// Runs one scalar stage for each member.
struct ComputeScalars : Decision {
  TeamTables team;
  const ParameterMetadata* params;
  const Interpreted::Options* groups;
  const double *constants, *lengths;
  const Instruction* code;
  int length, first;

  OPTIMCORE_DEVICE_INLINE void operator()(double /*total*/, std::uint32_t member) const {
    if (team.is_idle(member)) return;
    Machine m{team.scalars_of<double>(member)};
    OPTIMCORE_NO_UNROLL
    for (int k = 0; k < length; ++k) {
      const Instruction i = code[k];
      calculate(m, i, [&] { m.result = access(i, member, m); });
      m.values[first + k] = m.result;
      team.scalars_of<float>(member)[first + k] = static_cast<float>(m.result);
    }
  }

 private:
  struct Machine {
    using V = double;

    double* values;
    double result = 0;

    OPTIMCORE_DEVICE_INLINE double operator[](int operand) const {
      return values[operand - kFirstScalar];
    }
    template <int kCount, class Formula>
    OPTIMCORE_DEVICE_INLINE void apply(Instruction i, Formula formula) {
      result = formula((*this)[i.x], kCount > 1 ? (*this)[i.y] : 0, kCount > 2 ? (*this)[i.z] : 0);
    }
    OPTIMCORE_DEVICE_INLINE void elementary(Instruction i) {
      result =
          elementary_function(i.op, (*this)[i.x], is_binary_elementary(i.op) ? (*this)[i.y] : 0);
    }
  };

  OPTIMCORE_DEVICE_INLINE double access(Instruction i, std::uint32_t member,
                                        const Machine& m) const {
    const Member& own = team.members[member];
    const ParameterMetadata param = params[own.entry];
    switch (i.op) {
      case Op::constant: return constants[i.y];
      case Op::option: return groups[param.group].values[i.y].numbers[i.z];
      case Op::lr: return read(groups[param.group].lr);
      case Op::count: return static_cast<double>(*param.count);
      case Op::length: return lengths[own.first_length + i.y];
      case Op::total: return team.totals[std::size_t{i.y} * team.entry_count + own.entry];
      default: {
        const DType dtype = (own.wide_states >> i.y & 1) != 0 ? DType::float64 : DType::float32;
        char* state = team.array<char>(member, i.y);
        if (i.op == Op::store) write_at(state, dtype, m[i.x]);
        return read_at(state, dtype);
      }
    }
  }
};

/// An index loop over the members. It leaves each reduction along an axis in its first partials.
///
/// A tall matrix has too many parts for one thread. So a first loop combines each *run* of parts
/// into the run's first, and a second loop combines the runs.
struct CombinePartials {
  static constexpr std::uint32_t kRun = 32;

  TeamTables team;
  const View* views;
  Reductions reductions;
  bool is_double, is_second;

  /// The indices that a member needs for one reduction.
  static constexpr std::int64_t count(const View& view, Op op, bool is_second) {
    const std::uint32_t parts = view.parts(is_along_rows(op));
    if (!is_along_axis(op) || (is_second ? parts <= kRun : parts == 1)) return 0;
    const std::uint32_t runs = is_second || parts == 0 ? 1 : (parts - 1) / kRun + 1;
    return view.units(is_along_rows(op)) * runs;
  }

  OPTIMCORE_DEVICE_INLINE void operator()(std::uint32_t member, std::int64_t index) const {
    OPTIMCORE_NO_UNROLL
    for (int k = 0; k < reductions.count; ++k) {
      const Instruction i = reductions.list[k];
      if (index >= count(views[member], i.op, is_second)) continue;
      is_double ? combine<double>(i, member, index) : combine<float>(i, member, index);
    }
  }

 private:
  template <class T>
  OPTIMCORE_DEVICE_INLINE void combine(Instruction i, std::uint32_t member,
                                       std::int64_t index) const {
    const std::int64_t units = views[member].units(is_along_rows(i.op));
    const std::int64_t parts = views[member].parts(is_along_rows(i.op));
    const std::int64_t run = index < units ? 0 : index / units, begin = run * kRun;
    const std::int64_t end = is_second ? parts : std::min(parts, begin + kRun);
    const std::int64_t step = is_second ? kRun : 1;
    T* own = team.array<T>(member, i.y) + (index - run * units);
    double sum = 0;
    T most = -kInfinity;
    OPTIMCORE_UNROLL_BY_16
    for (std::int64_t part = begin; part < end; part += step) {
      sum += own[part * units];
      most = maximum(most, own[part * units]);
    }
    own[begin * units] = is_max(i.op) ? most : static_cast<T>(sum);
  }
};

}  // namespace optimcore::detail::program
