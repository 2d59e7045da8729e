#include "optim/muon/schedule.h"

#include <numeric>

namespace optimcore::detail {
namespace {

using Jobs = std::vector<Job*>;

/// A GPU needs many matrices at once to fill its last wave of tiles, and this leaves room for the
/// tables within 1 GiB. On the CPU one large product is work enough.
std::size_t scratch_budget(const Job& job) {
  return std::size_t{job.param->weight().device.is_cuda() ? 1000U : 64U} << 20;
}

/// Equal parts make for one all-gather in place of a broadcast from each rank. That is worth
/// sending this much more.
constexpr double kMostPadding = 1.04;
/// A matrix that is too large for the budget by itself still has this many replicas work at once.
constexpr int kLeastBusyReplicas = 8;

/// Places the parcels of a batch's jobs, fills in its sizes, and returns those of its regions.
Regions lay_out(const Team& team, const Jobs& jobs, ScheduledBatch& batch) {
  const std::size_t shards = team.shards.size, replicas = team.replicas.size;
  std::vector<Regions> of_owner(shards * replicas);
  batch.inbound.assign(replicas, 0);
  batch.outbound.assign(replicas, 0);
  Regions sizes;
  for (Job* job : jobs) {
    Regions& own = of_owner[job->owner];
    job->inbound_at = std::exchange(own.received, own.received + job->inbound_bytes);
    job->outbound_at = std::exchange(own.results, own.results + job->outbound_bytes);
    own.iteration += job->iteration_bytes;
    const std::size_t replica = job->owner / shards;
    batch.inbound[replica] = std::max(batch.inbound[replica], own.received);
    batch.outbound[replica] = std::max(batch.outbound[replica], own.results);
    sizes.iteration = std::max(sizes.iteration, own.iteration);
  }
  const std::size_t largest = shards * std::ranges::max(batch.outbound);
  const std::size_t total = shards * std::reduce(batch.outbound.begin(), batch.outbound.end());
  const bool pads = replicas * largest <= kMostPadding * total;
  batch.gathered.clear();
  for (const std::size_t bytes : batch.outbound)
    batch.gathered.push_back(pads ? largest : shards * bytes);
  if (!team.has_buffers) return sizes;
  sizes.directions = shards * std::ranges::max(batch.inbound);
  sizes.received = shards > 1 ? sizes.directions : 0;
  sizes.results = shards > 1 ? largest : 0;
  sizes.gathered = pads ? replicas * largest : total;
  return sizes;
}

/// Lays the team out for these batches, and returns the bytes that it then takes.
std::size_t lay_out(Team& team, std::span<const Jobs> batches) {
  team.batches.resize(batches.size());
  Regions most;
  for (std::size_t b = 0; b < batches.size(); ++b) {
    const Regions own = lay_out(team, batches[b], team.batches[b]);
    most = {std::max(most.directions, own.directions), std::max(most.received, own.received),
            std::max(most.results, own.results), std::max(most.gathered, own.gathered),
            std::max(most.iteration, own.iteration)};
  }
  std::size_t bytes = 0;
  const auto take = [&](std::size_t size) { return std::exchange(bytes, bytes + size); };
  Regions& at = team.offsets;
  at.directions = take(most.directions);
  at.received = team.shards.size > 1 ? take(most.received) : at.directions;
  // With two batches, all directions have left before the first result does.
  at.results = batches.size() > 2 ? take(most.results) : at.directions;
  at.gathered = take(most.gathered);
  at.iteration = take(most.iteration);
  return bytes;
}

/// For a rank by itself. Matrices of one kind stay together, as they share their products.
std::vector<Jobs> fill_batches(Jobs jobs) {
  std::ranges::stable_sort(jobs, std::greater{}, [](Job* job) { return job->matrices[0].kind; });
  std::vector<Jobs> batches;
  std::size_t filled = 0;
  for (Job* job : jobs) {
    if (batches.empty() || filled + job->iteration_bytes > scratch_budget(*job)) {
      batches.emplace_back();
      filled = 0;
    }
    batches.back().push_back(job);
    filled += job->iteration_bytes;
  }
  return batches;
}

/// Gives each job, from the largest down, to the rank with the least work so far. Round `k` has
/// each owner's job number `k`, so that the parts of its transfers are about equal.
std::vector<Jobs> choose_owners(const Team& team, Jobs jobs) {
  std::ranges::stable_sort(jobs, std::greater{}, &Job::cost);
  std::vector<double> work(static_cast<std::size_t>(team.shards.size) * team.replicas.size);
  std::vector<std::size_t> counts(work.size());
  std::vector<Jobs> rounds;
  for (Job* job : jobs) {
    job->owner = static_cast<int>(std::ranges::min_element(work) - work.begin());
    work[job->owner] += job->cost();
    if (counts[job->owner] == rounds.size()) rounds.emplace_back();
    rounds[counts[job->owner]++].push_back(job);
  }
  return rounds;
}

/// Every rank receives all replicas' results, so a round with many of those has to be split.
std::vector<Jobs> split_rounds(Team& team, const std::vector<Jobs>& rounds) {
  std::vector<Jobs> split;
  for (Jobs round : rounds) {
    std::ranges::sort(round, {}, &Job::owner);
    const auto replica_of = [&](const Job* job) { return job->owner / team.shards.size; };
    const auto fits = [&](const Jobs& jobs) {
      return lay_out(team, std::span(&jobs, 1)) <= scratch_budget(*round[0]);
    };
    int busy = 0;
    for (std::size_t begin = 0, end = 0; begin < round.size(); begin = end) {
      while (end < round.size() && replica_of(round[end]) == replica_of(round[begin])) ++end;
      const Jobs next(round.begin() + begin, round.begin() + end);
      Jobs joined = busy > 0 ? split.back() : Jobs{};
      joined.insert(joined.end(), next.begin(), next.end());
      if (busy > 0 && (fits(joined) || (busy < kLeastBusyReplicas && !fits(next)))) {
        split.back() = joined;
        ++busy;
      } else {
        split.push_back(next);
        busy = 1;
      }
    }
  }
  return split;
}

/// Deals the rounds out to the fewest batches that fit, evenly, so that each batch's products take
/// about as long as its neighbours' transfers.
std::vector<Jobs> deal_batches(Team& team, const Jobs& jobs) {
  std::vector<Jobs> rounds = split_rounds(team, choose_owners(team, jobs));
  const std::size_t limit = std::max(scratch_budget(*jobs[0]), lay_out(team, rounds));
  for (std::size_t count = 1; count < rounds.size(); count += 1 + count / 8) {
    std::vector<Jobs> batches(count);
    std::vector<std::size_t> filled(count);
    for (const Jobs& round : rounds) {
      const std::size_t b = std::ranges::min_element(filled) - filled.begin();
      batches[b].insert(batches[b].end(), round.begin(), round.end());
      for (const Job* job : round) filled[b] += job->outbound_bytes;
    }
    if (lay_out(team, batches) <= limit) return batches;
  }
  return rounds;
}

Team team_for(const Job& job, bool replicas_divide) {
  const std::optional<Placement>& placement = job.param->placement;
  const RankGroup replicas = replicas_divide && placement ? placement->replicas : RankGroup{};
  return {job.dtype, job.shards, replicas,
          job.is_buffered || replicas.size > 1 || job.dtype != job.result_dtype()};
}

}  // namespace

Schedule make_schedule(std::span<const MuonParameter> params, std::span<const Muon::Options> groups,
                       bool replicas_divide) {
  Schedule schedule;
  std::vector<Job> jobs;
  for (const MuonParameter& param : params) {
    const Muon::Options& options = groups[param.group];
    const Iteration own = iteration_of(options.ns_coefficients, options.ns_steps);
    const std::size_t number =
        std::ranges::find(schedule.iterations, own) - schedule.iterations.begin();
    if (number == schedule.iterations.size()) schedule.iterations.push_back(own);
    add_jobs(param, options, number, jobs);
  }
  // Teams come in the order of their first parameters, which is the same on all of their ranks.
  const auto key = [](const Team& team) {
    return std::tuple(team.dtype, team.shards.id, team.replicas.id, team.has_buffers);
  };
  std::vector<Jobs> jobs_of;
  for (Job& job : jobs) {
    const Team team = team_for(job, replicas_divide);
    const std::size_t t =
        std::ranges::find(schedule.teams, key(team), key) - schedule.teams.begin();
    if (t == schedule.teams.size()) schedule.teams.push_back(team);
    jobs_of.resize(schedule.teams.size());
    jobs_of[t].push_back(&job);
  }
  for (std::size_t t = 0; t < jobs_of.size(); ++t) {
    Team& team = schedule.teams[t];
    const auto batches =
        team.has_buffers ? deal_batches(team, jobs_of[t]) : fill_batches(jobs_of[t]);
    schedule.bytes = std::max(schedule.bytes, lay_out(team, batches));
    for (std::size_t b = 0; b < batches.size(); ++b) {
      for (Job* job : batches[b]) team.batches[b].jobs.push_back(std::move(*job));
    }
  }
  return schedule;
}

bool have_same_schedule(const Muon::Options& a, const Muon::Options& b) {
  const auto key = [](const Muon::Options& o) {
    return std::tie(o.ns_coefficients, o.ns_steps, o.adjust_lr_fn, o.batch_axes, o.split,
                    o.transposed);
  };
  return key(a) == key(b);
}

OwnMatrices::OwnMatrices(const Schedule& schedule, const Team& team, const ScheduledBatch& batch,
                         Scratch& scratch)
    : numbers(batch.jobs.size()) {
  using Listed = std::pair<MatrixKind, std::size_t*>;
  std::vector<Listed> listed;
  for (std::size_t j = 0; j < batch.jobs.size(); ++j) {
    const Job& job = batch.jobs[j];
    numbers[j].resize(job.owner == team.rank() ? job.matrices.size() : 0);
    for (std::size_t m = 0; m < numbers[j].size(); ++m)
      listed.emplace_back(job.matrices[m].kind, &numbers[j][m]);
  }
  std::ranges::stable_sort(listed, {}, &Listed::first);
  std::vector<MatrixKind> kinds;
  for (const auto& [kind, number] : listed) {
    *number = kinds.size();
    kinds.push_back(kind);
  }
  iteration = NewtonSchulz(kinds, schedule.iterations, team.dtype, scratch);
}

}  // namespace optimcore::detail
