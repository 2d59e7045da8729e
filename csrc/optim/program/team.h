// Planning and running one program for the tensors of a team (tables.h).
#pragma once

#include "optim/muon/orthogonalize.h"
#include "optim/program/program.h"
#include "optim/program/tables.h"
#include "optim/stages.h"

namespace optimcore::detail::program {

/// What all teams of a step share. The device's pointers are set once the executor has committed.
struct SharedTables {
  const PrepareStep<Interpreted>& prepared;
  /// The step's entries in their weights' memory order, and in row-major order for tiles.
  const Pass<kOperands>&in_memory_order, &row_major;
  char *scratch, *large;
  double *totals, *of_chunks;
};

/// How much of those a team needs. Teams run one after another, and so can use the same memory.
struct Needs {
  std::size_t scratch_bytes = 0, large_bytes = 0, totals = 0, chunk_totals = 0;
};

class Team {
 public:
  Team(const Program& program, Arithmetic arithmetic, Device device)
      : program_(program), arithmetic_(arithmetic), device_(device) {}

  /// Values of the weights' size, which `orthogonalize` needs, limit how many tensors a team takes.
  bool takes(const Program& program, Arithmetic arithmetic, const Tensor& weight) const;
  void add(const ParameterTensors& param, Member member);

  /// Once all members have been added.
  const Needs& complete();
  /// Schedules the products, and returns the scratch that they need.
  std::size_t schedule_products(const Checker& check, char* large);
  void plan(Executor& executor, const StepInputs& inputs, char* products_scratch);
  void run(const Executor& executor, const SharedTables& shared) const;

 private:
  /// The chunks of a pass or an index loop.
  struct Chunks {
    std::vector<std::uint32_t> first = {0};
    const std::uint32_t* staged = nullptr;
    std::int64_t elements = 0;

    void add(std::int64_t count);
    template <int N>
    Pass<N> applied_to(Pass<N> pass) const;
  };

  struct PlannedStage {
    Chunks pass;
    std::array<Chunks, 2> partials;  ///< For each loop of `CombinePartials`.
    int batches_in_chunk = 0;
    Reductions reductions{};
    Tallies tallies{};
    std::vector<Instruction> code;  ///< Of a pass, in its backend's form.
    const Instruction* scalar_code = nullptr;
    const std::uint16_t* used_scalars = nullptr;
    std::unique_ptr<Orthogonalizer> products;
  };

  /// Of a member that is cut across ranks.
  struct Cut {
    std::uint32_t member, position;
    std::uint64_t axes;
  };

  DType real() const {
    return arithmetic_ == Arithmetic::float64 ? DType::float64 : DType::float32;
  }
  int batch() const { return kRegisterBytes / size_of(real()); }
  const std::vector<View>& views(Domain domain) const { return views_[static_cast<int>(domain)]; }
  std::size_t large_bytes_for(const Tensor& weight) const;
  int batches_in_chunk(const Stage& stage) const;
  void plan_stage(const Stage& stage, PlannedStage& planned) const;
  void place_arrays();

  TeamTables tables(const SharedTables& shared) const;
  void run_pass(const Executor& executor, const SharedTables& shared, std::size_t k) const;
  void conclude(const Executor& executor, const ProgramPass& pass, std::size_t k) const;
  void add_up_shards(const Executor& executor, const ProgramPass& pass, Domain domain) const;

  const Program& program_;
  Arithmetic arithmetic_;
  Device device_;
  std::vector<Member> members_;
  std::vector<Dims> shapes_;
  std::array<std::vector<View>, kDomains> views_;
  std::vector<double> lengths_;
  std::vector<Cut> cuts_;
  std::vector<std::int64_t> offsets_;
  std::vector<PlannedStage> stages_;
  Needs needs_;
  std::size_t large_bytes_ = 0;

  TeamTables staged_{};
  std::array<const View*, kDomains> staged_views_{};
  const double *staged_constants_ = nullptr, *staged_lengths_ = nullptr;
};

}  // namespace optimcore::detail::program
