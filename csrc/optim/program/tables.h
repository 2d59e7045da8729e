// What the interpreter's kernels are given. A *team* is the tensors of a step that have one
// program, one precision and one storage policy, and so share launches.
#pragma once

#include "backend/cpu/isa.h"
#include "optim/program/options.h"
#include "optim/program/tiling.h"
#include "optim/step_kernels.h"

namespace optimcore::detail::program {

inline constexpr int kOperands = kStepOperands<Interpreted>;

struct Member {
  std::uint32_t entry;             ///< Among the step's.
  std::uint32_t index_strides_at;  ///< As `ElementIndices::strides_at`, within this rank's part.
  std::uint32_t first_length;      ///< Of its whole shape, in `TeamTables::lengths`.
  std::uint8_t wide_states;        ///< A bit for each statistic that is float64.
  /// CUDA: whether its operands allow vector accesses, and whether its rows and arrays do too.
  bool has_vectors, has_vector_rows;
};

struct TeamTables {
  const Member* members;
  const TensorCoefficients<Interpreted>* coefficients;
  double* const* statistics;
  /// For each member, each array's offset in bytes: in `large` for elements, or else in `scratch`.
  const std::int64_t* offsets;
  char *scratch, *large;
  /// For each member, its scalars. Passes in float32 read a copy in that.
  double* scalars;
  float* narrow_scalars;
  double* totals;  ///< For each total, one for each of the step's entries.
  std::uint32_t member_count, entry_count;
  int array_count, scalar_count;

  OPTIMCORE_DEVICE_INLINE bool is_idle(std::uint32_t member) const {
    return coefficients[members[member].entry].idle;
  }

  template <class T>
  OPTIMCORE_DEVICE_INLINE T* array(std::uint32_t member, int k, bool of_elements = false) const {
    if (k < kMostStatistics)
      return reinterpret_cast<T*>(
          statistics[std::size_t{members[member].entry} * kMostStatistics + k]);
    const std::int64_t offset = offsets[std::size_t{member} * array_count + k - kMostStatistics];
    return reinterpret_cast<T*>((of_elements ? large : scratch) + offset);
  }

  template <class T>
  OPTIMCORE_DEVICE_INLINE T* scalars_of(std::uint32_t member) const {
    if constexpr (sizeof(T) == sizeof(float)) {
      return narrow_scalars + std::size_t{member} * scalar_count;
    } else {
      return scalars + std::size_t{member} * scalar_count;
    }
  }
};

/// A pass's reductions, in their order.
struct Reductions {
  std::array<Instruction, kMostReductions> list;
  int count;
  /// For each of them in turn, a value for each chunk. Only whole reductions use theirs.
  double* of_chunks;
};

enum class Arithmetic : std::uint8_t { float32, compressed, float64 };

struct ProgramPass {
  TeamTables team;
  /// It has the entries of the whole step, but its chunks are those of the team's members.
  Pass<kOperands> pass;
  const View* views;  ///< For each member.
  const CompressedFor<Interpreted>* compressed;
  Reductions reductions;
  const std::uint16_t* used_scalars;  ///< CUDA: as `Stage::scalars`.
  int used_scalar_count;
  Arithmetic arithmetic;
  int registers, batches_in_chunk, length;
  unsigned operands_read;
  bool is_over_elements, is_tiled, has_arrays, is_final;
  std::array<Instruction, kMostInstructions> code;
};

/// Adds up each member's chunks, for all whole reductions of a pass.
struct ChunkTotals {
  TeamTables team;
  const std::uint32_t* first_chunk;
  Reductions reductions;
};

}  // namespace optimcore::detail::program

namespace optimcore::detail::cpu {
template <Isa kIsa>
void interpret(const program::ProgramPass& pass, std::uint32_t begin, std::uint32_t end);
}

namespace optimcore::detail::cuda {
void interpret(const program::ProgramPass& pass, void* stream);
void add_up_chunks(const program::ChunkTotals& totals, void* stream);
}  // namespace optimcore::detail::cuda
