// XLA's own threads, borrowed for one call. OpenMP's would spin against them, and XLA calls from
// many threads, each of which would get a pool of its own.
#pragma once

#include <atomic>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

#include "cpu/threads.h"

namespace optimcore::bindings {

/// A helper may start late or never, as XLA's pool has other work. Whoever is there does its share.
class Crew final : public detail::cpu::Team {
 public:
  using Task = std::function<void()>;

  /// `schedule` gives a task to the pool.
  explicit Crew(std::function<void(Task)> schedule) : schedule_(std::move(schedule)) {}
  ~Crew() override {
    if (board_) board_->dismissed = true;
  }

  void run(int size, const std::function<void(int)>& share) override {
    if (!board_) recruit(size);
    Board& board = *board_;
    board.share = &share;
    board.unfinished = size;
    for (Board::Seat& seat : board.seats) seat.open = true;
    board.work_from(0);
    while (board.unfinished > 0) std::this_thread::yield();
  }

 private:
  struct Board {
    struct alignas(64) Seat {
      std::atomic<bool> open = false;
    };

    explicit Board(int size) : seats(size) {}

    /// A member takes its own share first, whose data it may still have in its cache.
    void work_from(std::size_t own) {
      for (std::size_t k = 0; k < seats.size(); ++k) {
        const std::size_t member = (own + k) % seats.size();
        if (!seats[member].open || !seats[member].open.exchange(false)) continue;
        (*share)(static_cast<int>(member));
        --unfinished;
      }
    }

    std::vector<Seat> seats;
    const std::function<void(int)>* share = nullptr;
    std::atomic<int> unfinished = 0;
    std::atomic<bool> dismissed = false;
  };

  void recruit(int size) {
    board_ = std::make_shared<Board>(size);
    for (int member = 1; member < size; ++member) {
      schedule_([board = board_, member, leader = std::this_thread::get_id()] {
        // A pool whose queue is full runs a task at once, on the thread that brings it.
        if (std::this_thread::get_id() == leader) return;
        for (; !board->dismissed; std::this_thread::yield()) {
          if (board->seats[member].open) board->work_from(member);
        }
      });
    }
  }

  std::function<void(Task)> schedule_;
  std::shared_ptr<Board> board_;  ///< A helper that starts after the call still looks at it.
};

}  // namespace optimcore::bindings
