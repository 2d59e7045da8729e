// The one thread on which large CPU calls run.
//
// XLA makes independent calls at once, from any of its threads. OpenMP would give each of those a
// pool of its own, and the pools would spin against each other.
#pragma once

#include <condition_variable>
#include <future>
#include <mutex>
#include <thread>
#include <utility>

namespace optimcore::bindings {

class Worker {
 public:
  /// Waits for its turn and for the result, and rethrows what `work` throws.
  static void run(std::packaged_task<void()> work) {
    static Worker& worker = *new Worker;  // Never destroyed, as its thread never ends.
    std::future<void> result = work.get_future();
    const std::lock_guard turn(worker.turn_);
    {
      const std::lock_guard lock(worker.mutex_);
      worker.work_ = std::move(work);
    }
    worker.waiting_.notify_one();
    result.get();
  }

 private:
  Worker() {
    std::thread([this] { serve(); }).detach();
  }

  [[noreturn]] void serve() {
    for (;;) {
      std::unique_lock lock(mutex_);
      waiting_.wait(lock, [&] { return work_.valid(); });
      std::packaged_task<void()> work = std::exchange(work_, {});
      lock.unlock();
      work();
    }
  }

  std::mutex turn_, mutex_;
  std::condition_variable waiting_;
  std::packaged_task<void()> work_;
};

}  // namespace optimcore::bindings
