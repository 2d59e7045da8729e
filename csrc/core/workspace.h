// What a Workspace keeps between calls.
#pragma once

#include <exception>
#include <memory>
#include <vector>

#include "optimcore/context.h"

namespace optimcore {

namespace detail {
class Engine;

/// What a dry run throws once all its checks have passed.
struct DryRunPassed : std::exception {};
}  // namespace detail

struct Workspace::Contents {
  struct Block {
    std::shared_ptr<void> memory;
    std::size_t bytes = 0;
    Device device;
    std::uint64_t stream = 0;    ///< The identity of the only stream that has used `memory`.
    std::vector<char> uploaded;  ///< What `memory` starts with, on CUDA.
  };
  Block tables, large;

  std::shared_ptr<detail::Engine> engine;  ///< For the public `step`.

  /// Has operations stop when they have checked their arguments. Tensors then need no real memory.
  bool dry_run = false;
};

}  // namespace optimcore
