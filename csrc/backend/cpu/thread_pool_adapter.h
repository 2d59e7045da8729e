// Runs `parallel_for` on another library's thread pool, for one call. Under XLA, OpenMP's threads
// would spin against XLA's, and each calling thread would get an OpenMP pool of its own.
#pragma once

#include <atomic>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

#include "backend/cpu/threads.h"

namespace optimcore::detail::cpu {

/// A worker may start late or never, as XLA's pool has other work. Whoever is there does its share.
class ThreadPoolAdapter final : public ThreadPool {
 public:
  using Task = std::function<void()>;

  /// `schedule` gives a task to the pool.
  explicit ThreadPoolAdapter(std::function<void(Task)> schedule) : schedule_(std::move(schedule)) {}
  ~ThreadPoolAdapter() override {
    if (shared_) shared_->stopped = true;
  }

  void run(int size, const std::function<void(int)>& share) override {
    if (!shared_) start_workers(size);
    Shared& shared = *shared_;
    shared.share = &share;
    shared.unfinished = size;
    for (Shared::Worker& worker : shared.workers) worker.pending = true;
    shared.work_from(0);
    while (shared.unfinished > 0) std::this_thread::yield();
  }

 private:
  struct Shared {
    struct alignas(64) Worker {
      std::atomic<bool> pending = false;
    };

    explicit Shared(int size) : workers(size) {}

    /// A member takes its own share first, whose data it may still have in its cache.
    void work_from(std::size_t own) {
      for (std::size_t k = 0; k < workers.size(); ++k) {
        const std::size_t member = (own + k) % workers.size();
        if (!workers[member].pending || !workers[member].pending.exchange(false)) continue;
        (*share)(static_cast<int>(member));
        --unfinished;
      }
    }

    std::vector<Worker> workers;
    const std::function<void(int)>* share = nullptr;
    std::atomic<int> unfinished = 0;
    std::atomic<bool> stopped = false;
  };

  void start_workers(int size) {
    shared_ = std::make_shared<Shared>(size);
    for (int member = 1; member < size; ++member) {
      schedule_([shared = shared_, member, leader = std::this_thread::get_id()] {
        // A pool whose queue is full runs a task at once, on the thread that brings it.
        if (std::this_thread::get_id() == leader) return;
        for (; !shared->stopped; std::this_thread::yield()) {
          if (shared->workers[member].pending) shared->work_from(member);
        }
      });
    }
  }

  std::function<void(Task)> schedule_;
  std::shared_ptr<Shared> shared_;  ///< A worker that starts after the call still looks at it.
};

}  // namespace optimcore::detail::cpu
