// The interpreter's launches.
#include "backend/cuda/decide.cuh"
#include "backend/cuda/index_loop.cuh"
#include "optim/program/cuda/machine.cuh"

namespace optimcore::detail::cuda {
namespace {

using program::ProgramPass;

constexpr int kMostWarps = 4;
/// More than this for a block must be asked for.
constexpr int kUsualSharedBytes = 48 << 10;

template <class T, class Policy>
__global__ void __launch_bounds__(32 * kMostWarps, sizeof(T) == 4 && !Policy::kIsCompressed ? 6 : 5)
    interpret_chunks(const __grid_constant__ ProgramPass pass) {
  extern __shared__ float4 shared[];
  // The shuffle tells the compiler that all of a warp take the same branches.
  const unsigned warp = __shfl_sync(~0U, threadIdx.x / 32, 0);
  const std::uint32_t number = blockIdx.x * (blockDim.x / 32) + warp;
  if (number >= pass.pass.chunk_count) return;
  // The last pass runs backwards, to start on what is still in the cache.
  const std::uint32_t chunk = pass.is_final ? pass.pass.chunk_count - 1 - number : number;
  Machine<T, Policy> machine(pass, reinterpret_cast<char*>(shared) + warp * machine_bytes(pass));
  program::ChunkInterpreter<Policy, Machine<T, Policy>>(pass, machine, entry_of(pass.pass, chunk),
                                                        chunk)
      .run();
}

/// A block takes a member.
__global__ void __launch_bounds__(kThreads, 1)
    add_up_each_member(const __grid_constant__ program::ChunkTotals given) {
  const program::TeamTables& team = given.team;
  if (team.is_idle(blockIdx.x)) return;
  const std::uint32_t end = given.first_chunk[blockIdx.x + 1];
  for (int k = 0; k < given.reductions.count; ++k) {
    const program::Instruction i = given.reductions.list[k];
    if (is_along_axis(i.op)) continue;
    const double* values =
        given.reductions.of_chunks + std::size_t{given.first_chunk[team.member_count]} * k;
    const auto total_by = [&]<class Reducer>(Reducer, double total) {
#pragma unroll 16
      for (std::uint32_t chunk = given.first_chunk[blockIdx.x] + threadIdx.x; chunk < end;
           chunk += kThreads)
        total = Reducer::combine(total, values[chunk]);
      return block_reduce<Reducer>(std::array{total})[0];
    };
    const double total = is_max(i.op) ? total_by(program::Max{}, -kInfinity) : total_by(Sum{}, 0);
    if (threadIdx.x == 0)
      team.totals[std::size_t{i.y} * team.entry_count + team.members[blockIdx.x].entry] = total;
  }
}

}  // namespace

void interpret(const ProgramPass& pass, void* stream) {
  using enum program::Arithmetic;
  const auto kernel = pass.arithmetic == float32 ? interpret_chunks<float, FullPrecision>
                      : pass.arithmetic == float64
                          ? interpret_chunks<double, FullPrecision>
                          : interpret_chunks<float, CompressedFor<program::Interpreted>>;
  const int each = machine_bytes(pass);
  const unsigned warps = std::clamp(kUsualSharedBytes / each, 1, kMostWarps);
  if (each > kUsualSharedBytes) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               register_offset(program::kMostRegisters)));
  }
  const Grid grid{.blocks = (pass.pass.chunk_count - 1) / warps + 1,
                  .stream = stream,
                  .shared_bytes = warps * each,
                  .threads = 32 * warps};
  launch(kernel, grid, pass);
}

void add_up_chunks(const program::ChunkTotals& totals, void* stream) {
  launch(add_up_each_member, {totals.team.member_count, stream}, totals);
}

OPTIMCORE_DECIDE(PrepareStep<program::Interpreted>)
OPTIMCORE_DECIDE(program::ComputeScalars)
OPTIMCORE_INDEX_LOOP(program::CombinePartials)

}  // namespace optimcore::detail::cuda
