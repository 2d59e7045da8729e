// How Muon's work is divided among more ranks than the other tests can start. It needs no memory.
#include <numeric>

#include "device.h"
#include "optim/muon/schedule.h"

namespace {

namespace detail = optimcore::detail;

struct Model {
  int layers;
  std::vector<optimcore::Dims> matrices;
};

void check_schedule(const Model& model, int shards, int replicas) {
  std::vector<detail::MuonParameter> params;
  double weights = 0;
  for (std::uint32_t i = 0; i < model.layers * model.matrices.size(); ++i) {
    const optimcore::Dims& shape = model.matrices[i % model.matrices.size()];
    const std::vector<detail::MeshCut> cuts(shards > 1 ? 1 : 0, {shards, 0, 1});
    const optimcore::Tensor part =
        detail::layout_of(optimcore::DType::float32, detail::Shard::of(shape, cuts, 0).shape,
                          optimcore::Device::cuda(0));
    params.push_back({i,
                      i,
                      0,
                      {part},
                      {},
                      detail::Placement::of(shape, cuts, {1, 0, shards}, {2, 0, replicas})});
    weights += static_cast<double>(shape[0] * shape[1]);
  }
  const detail::Muon::Options options;
  const detail::Schedule schedule = detail::make_schedule(params, {&options, 1}, true);
  CHECK(schedule.bytes <= std::size_t{1000} << 20);
  std::vector<double> work(static_cast<std::size_t>(shards) * replicas);
  double gathered = 0, largest = 0;
  std::size_t jobs = 0;
  for (const detail::ScheduledBatch& batch : schedule.teams.at(0).batches) {
    gathered += static_cast<double>(std::reduce(batch.gathered.begin(), batch.gathered.end()));
    jobs += batch.jobs.size();
    for (const detail::Job& job : batch.jobs) {
      work.at(job.owner) += job.cost();
      largest = std::max(largest, job.cost());
    }
  }
  CHECK(jobs == params.size());
  CHECK(std::ranges::max(work) - std::ranges::min(work) <= largest);
  if (shards == 1) CHECK(gathered <= 2.1 * weights);
}

}  // namespace

TEST_CASE("muon's schedule is balanced and fits its scratch on any number of ranks") {
  const Model gpt2{12, {{768, 2304}, {768, 768}, {768, 3072}, {3072, 768}}};
  const Model llama{16,
                    {{2048, 2048},
                     {512, 2048},
                     {512, 2048},
                     {2048, 2048},
                     {8192, 2048},
                     {8192, 2048},
                     {2048, 8192}}};
  for (const Model& model : {gpt2, llama}) {
    for (const int ranks : {3, 8, 64, 512}) {
      check_schedule(model, 1, ranks);
      check_schedule(model, ranks, 1);
      check_schedule(model, 8, ranks);
    }
  }
}
