// Sharing work among threads.
#pragma once

#include <cstdint>
#include <functional>

namespace optimcore::detail::cpu {

/// The threads that a call gets when it asks for `requested`; zero asks for the default.
int thread_count(int requested);

/// Calls `run(begin, end)` on runs that cover `[0, count)`, in one parallel region. Little work,
/// going by `elements`, stays on the calling thread. `backwards` starts from the end, which an
/// earlier pass has left in the cache.
struct Split {
  int threads;
  std::int64_t elements;
  bool backwards = false;
  /// In elements: long enough for the prefetchers, short enough that a stalled thread holds up
  /// little.
  std::int64_t longest_run = 262144;
};
void parallel_for(std::uint32_t count, Split split,
                  const std::function<void(std::uint32_t, std::uint32_t)>& run);

/// Someone else's threads. While it exists, `parallel_for` on its thread uses them, not OpenMP's.
class ThreadPool {
 public:
  ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  virtual ~ThreadPool();

  /// Returns when `share(member)` has run once for each member. `size` is the same every time.
  virtual void run(int size, const std::function<void(int)>& share) = 0;
};

}  // namespace optimcore::detail::cpu
