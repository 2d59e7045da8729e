// Muon's schedule and iteration, between two copies in place of its passes.
#include "optim/muon/orthogonalize.h"

#include <list>

#include "core/aliasing.h"
#include "grad/clip_kernels.h"
#include "optim/muon/kernels.h"
#include "optim/muon/schedule.h"
#include "optim/rules/list.h"
#include "optimcore/orthogonalize.h"

namespace optimcore {
namespace detail {
namespace {

void check_tensors(Checker& check, std::span<const Tensor> matrices, std::span<const Tensor> out,
                   const Hyperparameters& group) {
  check.length("out", out.size(), matrices.size());
  AliasCheck aliasing(check, matrices.size());
  for (std::size_t i = 0; i < matrices.size(); ++i) {
    const Name name{"tree", i};
    const Tensor& x = matrices[i];
    check.floating(name, x);
    if (const std::string problem = orthogonalize_misfit(group, x.shape); !problem.empty())
      check.fail(name, problem);
    check.like({"out", i}, out[i], x.shape, x.dtype);
    if (!same_view(x, out[i])) aliasing.read(name, x);
    aliasing.write({"out", i}, out[i]);
  }
  aliasing.check_disjoint();
}

}  // namespace

class OrthogonalizedBatch {
 public:
  OrthogonalizedBatch(Executor& executor, const Checker& check, const Schedule& schedule,
                      const Team& team, const ScheduledBatch& batch, std::span<const Tensor> out,
                      Scratch scratch)
      : multiplier_(check, executor, team.dtype), own_(schedule, team, batch, scratch) {
    for (std::size_t j = 0; j < batch.jobs.size(); ++j) {
      const Job& job = batch.jobs[j];
      const JobMatrix& matrix = job.matrices[0];
      const std::size_t number = own_.numbers[j][0];
      const Tensor from = job.box.in(job.param->weight()),
                   to = job.box.in(out[job.param->position]);
      const Tensor input =
          matrix.stored.shaped_like(from, matrix.box, own_.iteration.input(number));
      const Tensor result =
          matrix.stored.shaped_like(from, matrix.box, own_.iteration.result(number));
      inputs_.add({&from, &input});
      results_.add({&result, &to});
    }
    executor.plan_reduce<Measure<SumSquares>>(measure_, sums_, inputs_);
    executor.plan_map<Scale>(normalize_, inputs_);
    executor.plan_map<Scale>(copy_, results_);
    executor.stage(one_on_device_, one_);
  }

  void run(const Executor& executor, FindInputFactors find) const {
    executor.reduce_locally(Measure<SumSquares>{}, measure_, sums_);
    find.sums = sums_.per_entry;
    executor.decide(find, nullptr, measure_.entry_count);
    executor.map(Scale{{}, {sums_.per_entry}, false}, normalize_, Order::backwards);
    own_.iteration.run(executor, multiplier_);
    executor.map(Scale{{}, {one_on_device_, 0}, false}, copy_, Order::forwards);
  }

 private:
  Multiplier multiplier_;
  OwnMatrices own_;
  TensorList<kPair> inputs_, results_;
  Pass<kPair> measure_{}, normalize_{}, copy_{};
  Sums sums_{};
  std::vector<double> one_ = {1};
  const double* one_on_device_ = nullptr;
};

struct Orthogonalizer::Plan {
  Muon::Options options;
  std::vector<Tensor> out;
  std::vector<MuonParameter> params;
  Schedule schedule;
  std::list<OrthogonalizedBatch> batches;  ///< They must stay in place.
};

Orthogonalizer::Orthogonalizer(std::span<const Tensor> matrices, std::span<const Tensor> out,
                               const Hyperparameters& group)
    : plan_(new Plan{group.as<Muon::Options>(), {out.begin(), out.end()}, {}, {}, {}}) {
  plan_->params.reserve(matrices.size());
  for (std::uint32_t i = 0; i < matrices.size(); ++i)
    plan_->params.push_back({i, i, 0, {matrices[i]}, {}, {}});
  plan_->schedule = make_schedule(plan_->params, {&plan_->options, 1}, false);
}

Orthogonalizer::~Orthogonalizer() = default;

std::size_t Orthogonalizer::scratch_bytes() const { return plan_->schedule.bytes; }

void Orthogonalizer::plan(Executor& executor, const Checker& check, char* scratch) {
  for (const Team& team : plan_->schedule.teams) {
    for (const ScheduledBatch& batch : team.batches) {
      plan_->batches.emplace_back(executor, check, plan_->schedule, team, batch, plan_->out,
                                  Scratch(executor.device(), scratch + team.offsets.iteration));
    }
  }
}

void Orthogonalizer::run(const Executor& executor) const {
  for (const OrthogonalizedBatch& batch : plan_->batches)
    batch.run(executor,
              {{}, plan_->options.eps, input_scale(plan_->schedule.iterations[0]), nullptr});
}

std::string orthogonalize_misfit(const Hyperparameters& group, const Dims& shape) {
  const auto& options = group.as<Muon::Options>();
  if (std::ssize(shape) >= Muon::row_axis(options) + 2) return Muon::misfit(options, shape);
  return "has shape " + to_text(shape) + ", which holds no matrix: leave it out";
}

void orthogonalize(std::span<const Tensor> matrices, std::span<const Tensor> out,
                   Hyperparameters group, const Context& context) {
  Checker check("orthogonalize", context);
  group.validate(check, Name::kWhole);
  check_tensors(check, matrices, out, group);
  Orthogonalizer all(matrices, out, group);
  if (all.scratch_bytes() == 0) return;

  Executor executor(check.device(), context);
  all.plan(executor, check,
           aligned(executor.allocate_large(all.scratch_bytes() + Scratch::kAlignment)));
  executor.commit();
  all.run(executor);
}

}  // namespace detail

void orthogonalize(std::span<const Tensor> matrices, std::span<const Tensor> out,
                   const OrthogonalizeOptions& options, const Context& context) {
  MuonOptions muon;
  muon.ns_steps = options.ns_steps;
  muon.ns_coefficients = options.ns_coefficients;
  muon.eps = options.eps;
  muon.batch_axes = options.batch_axes;
  detail::orthogonalize(matrices, out, {detail::schema_of(muon), muon}, context);
}

}  // namespace optimcore
