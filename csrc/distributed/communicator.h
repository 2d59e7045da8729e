// All that a step asks of other ranks. Each collective runs in the order of the call's stream.
#pragma once

#include <span>

#include "optimcore/context.h"

namespace optimcore::detail {

/// A tensor whose `axes`, a bit for each, are sharded as those of the parameter at `position` are.
/// Both views are row-major, and `whole` has memory only on the rank that is its `owner`.
struct Transfer {
  std::uint32_t position;
  int owner;
  std::uint64_t axes;
  Tensor local, whole;
  /// `local` is state and not scratch, so a skipped step must not scatter into it.
  bool is_state = false;
};

enum class Collective : std::uint8_t {
  gather,   ///< Copies all ranks' parts to the owners. All transfers have one `ShardGroup`.
  scatter,  ///< The way back.
  sum,      ///< Adds each `local` up, in place, over the ranks among which its `axes` are cut.
};

/// How the totals of a measuring pass are used.
enum class Scope : std::uint8_t {
  tensor,  ///< Each by itself, as in a trust ratio.
  model,   ///< Only their sum, as in the global norm. Ranks that hold other tensors add to it.
};

class Communicator {
 public:
  virtual ~Communicator() = default;

  /// Whether any tensor of the call is only a part of a larger one.
  virtual bool has_shards() const = 0;
  /// Whether `exchange` works.
  virtual bool can_exchange() const { return true; }
  /// Whether the next collective's result is known already, so that the passes which lead up to it
  /// must be left out.
  virtual bool knows_next() const { return false; }

  /// Called once a step has passed all checks, before it writes anything. It may still throw, or
  /// change the value that the step's `skip_if` points to.
  virtual void begin() {}
  /// Combines each tensor's totals over its shards, in place.
  virtual void all_reduce(const Totals& totals, Scope scope) = 0;
  virtual void exchange(Collective /*collective*/, std::span<const Transfer> /*transfers*/) {}
};

/// The simplest form: a context's `reduce`, if it has one.
class ReduceHook final : public Communicator {
 public:
  explicit ReduceHook(const Context& context) : context_(context) {}

  bool has_shards() const override { return static_cast<bool>(context_.reduce); }
  bool can_exchange() const override { return false; }
  void all_reduce(const Totals& totals, Scope /*scope*/) override {
    if (context_.reduce) context_.reduce(totals);
  }

 private:
  const Context& context_;
};

}  // namespace optimcore::detail
