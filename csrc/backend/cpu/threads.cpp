#include "backend/cpu/threads.h"

#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <string>
#include <thread>

#include "backend/cpu/process.h"
#include "optimcore/errors.h"
#include "optimcore/runtime.h"

namespace optimcore {
namespace {

constexpr int kMaxThreads = 1024;
// Waking the threads costs about as much as stepping this many elements.
constexpr std::int64_t kSerialElements = 32768;

std::atomic<int> chosen_threads = 0;

// A forked child inherits OpenMP's record of the pool but not its threads, and would wait for them
// for ever in its first parallel region.
std::atomic<bool> forked = false;
[[maybe_unused]] const int kForkHandler = pthread_atfork(nullptr, nullptr, [] { forked = true; });
// A child that loads this library after the fork cannot know whether its parent had a pool. The
// record belongs to the thread that forked, so its regions start from a new thread.
const bool kForkedBeforeLoading = detail::cpu::is_forked_child();

/// More threads than a container has time for would all be stopped when that is used up.
int default_thread_count() {
  static const int kMost = std::getenv("OMP_NUM_THREADS") != nullptr
                               ? kMaxThreads
                               : detail::cpu::cpu_quota().value_or(kMaxThreads);
  return std::min(omp_get_max_threads(), kMost);
}

using Clock = std::chrono::steady_clock;

/// Notices when other threads hold the cores, as a BLAS pool does while it spins between products.
/// A parallel region then waits milliseconds for the scheduler, and small work is better done
/// alone.
class Contention {
 public:
  bool favours_serial(std::int64_t elements) const {
    // An element takes one thread about half a nanosecond.
    return std::chrono::nanoseconds(elements / 2) < stall_ && Clock::now() < until_;
  }

  /// `alone` estimates what the region would have taken one thread.
  void record(Clock::duration taken, Clock::duration alone) {
    ++regions_since_stall_;
    if (taken < 2 * alone + std::chrono::microseconds(50)) return;
    // One stall may be a pool that had to be woken, as it must be after working alone for a while.
    const bool again = regions_since_stall_ <= 4;
    regions_since_stall_ = again ? kLongAgo : 0;
    if (!again) return;
    stall_ = taken;
    until_ = Clock::now() + std::min<Clock::duration>(50 * taken, std::chrono::seconds(1));
  }

 private:
  static constexpr std::int64_t kLongAgo = 100;

  std::int64_t regions_since_stall_ = kLongAgo;
  Clock::duration stall_{};
  Clock::time_point until_{};
};

thread_local Contention contention;
thread_local detail::cpu::ThreadPool* borrowed = nullptr;

}  // namespace

void set_num_threads(int count) {
  if (count < 1 || count > kMaxThreads) {
    throw ValueError("set_num_threads: the count must be between 1 and " +
                     std::to_string(kMaxThreads) + ", got " + std::to_string(count));
  }
  chosen_threads = count;
}

int get_num_threads() { return detail::cpu::thread_count(0); }

int detail::cpu::thread_count(int requested) {
  if (forked) return 1;
  const int count = requested > 0 ? requested : chosen_threads.load();
  return std::min(count > 0 ? count : default_thread_count(), kMaxThreads);
}

detail::cpu::ThreadPool::ThreadPool() { borrowed = this; }
detail::cpu::ThreadPool::~ThreadPool() { borrowed = nullptr; }

void detail::cpu::parallel_for(std::uint32_t count, Split split,
                               const std::function<void(std::uint32_t, std::uint32_t)>& run) {
  if (split.threads == 1 || count <= 1 || split.elements <= kSerialElements ||
      (borrowed == nullptr && contention.favours_serial(split.elements))) {
    return run(0, count);
  }
  const std::int64_t rounds = 1 + split.elements / split.longest_run / split.threads;
  const std::int64_t runs = std::min<std::int64_t>(count, rounds * split.threads);
  std::atomic<std::int64_t> taken = 0;
  // Returns how many runs it took.
  const auto share = [&](int member, int team) {
    std::int64_t done = 0;
    // A thread's first run is fixed, so small models stay in the same core's cache.
    for (std::int64_t turn = member; turn < runs; turn = team + taken++, ++done) {
      const std::int64_t k = split.backwards && rounds > 1 ? runs - 1 - turn : turn;
      run(static_cast<std::uint32_t>(count * k / runs),
          static_cast<std::uint32_t>(count * (k + 1) / runs));
    }
    return done;
  };
  if (borrowed != nullptr)
    return borrowed->run(split.threads, [&](int member) { share(member, split.threads); });

  Clock::duration alone{};
  const Clock::time_point start = Clock::now();
  const auto region = [&] {
  // Always the whole team: libgomp ends the threads that a smaller one leaves out.
#pragma omp parallel num_threads(split.threads)
    {
      const Clock::time_point began = Clock::now();
      const std::int64_t done = share(omp_get_thread_num(), omp_get_num_threads());
      if (omp_get_thread_num() == 0) alone = (Clock::now() - began) * runs / done;
    }
  };
  kForkedBeforeLoading ? std::thread(region).join() : region();
  contention.record(Clock::now() - start, alone);
}

}  // namespace optimcore
