// All that a step asks of other ranks. A parameter's `position` stands for the ranks that share it.
#pragma once

#include <span>

#include "optimcore/context.h"

namespace optimcore::detail {

/// Numbers to add up, in place, over the ranks among which these `axes` of a parameter are cut.
struct PartialSums {
  std::uint32_t position;
  std::uint64_t axes;  ///< A bit for each.
  Tensor values;
};

/// A transfer that has been started.
enum class Transfer : std::uint32_t {};  // NOLINT(performance-enum-size): it has no enumerators.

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
  /// Whether it can do more than `all_reduce`.
  virtual bool can_exchange() const { return true; }
  /// Whether the next collective's result is known already, so that the passes which lead up to it
  /// must be left out.
  virtual bool knows_next() const { return false; }

  /// Called once a step has passed all checks, before it writes anything. It may still throw, or
  /// change the value that the step's `skip_if` points to.
  virtual void begin() {}
  /// Combines each tensor's totals over its shards, in place and in the order of the call's stream.
  virtual void all_reduce(const Totals& totals, Scope scope) = 0;
  virtual void add_up(std::span<const PartialSums> /*sums*/) {}
  /// The same with the largest value in place of the sum, or NaN if any rank has that.
  virtual void take_maxima(std::span<const PartialSums> /*values*/) {}

  // A transfer starts after the stream's work so far and after all earlier transfers, and runs
  // beside whatever comes next. Buffers are vectors of bytes.

  /// Among a parameter's shards: part `k` of `send` goes to rank `k`, and part `k` of `receive`
  /// comes from there. All parts have one size. It may overwrite `send`.
  virtual Transfer all_to_all(std::uint32_t /*position*/, const Tensor& /*send*/,
                              const Tensor& /*receive*/) {
    return {};
  }
  /// Among its replicas, in place: `buffer` has a part of `sizes[k]` bytes from each rank `k`.
  virtual Transfer all_gather(std::uint32_t /*position*/, const Tensor& /*buffer*/,
                              std::span<const std::size_t> /*sizes*/) {
    return {};
  }
  /// Has the call's stream wait for it.
  virtual void wait(Transfer /*transfer*/) {}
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
