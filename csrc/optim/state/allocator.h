// State for optimizers that own theirs: every slot of many parameters, packed into a few blocks.
#pragma once

#include <memory>
#include <span>

#include "core/aliasing.h"
#include "optim/schema.h"

namespace optimcore::detail {

/// Refuses weights that no step could take. `first` is the position of the first, for messages.
void check_weights(Checker& check, std::span<const Tensor> weights, std::size_t first = 0);

/// Refuses options that need other state than that which was made for `made`. A number may switch
/// a slot off, as a momentum of 0 does, and later on again.
void check_state_suffices(const Checker& check, const Hyperparameters& made,
                          const Hyperparameters& now);

struct PinnedBlock {
  std::shared_ptr<void> memory;
  Tensor tensor;
};

class PackedState {
 public:
  /// Users see the averages, so a front end may give those memory of their own.
  enum class Averages : std::uint8_t { packed, apart };

  explicit PackedState(Averages averages) : averages_(averages) {}

  using SlotLists = std::span<const std::shared_ptr<const Slots>>;

  /// The size of the block that `extend` needs for all these slots: a multiple of 8.
  std::size_t bytes_for(SlotLists slots) const;
  /// Allocates the block for those of them that are offloaded. It has no memory if none is.
  PinnedBlock pinned_block_for(SlotLists slots, Device gpu) const;
  /// Places the state of more parameters and groups in those blocks, which must outlive this.
  void extend(SlotLists params, const Tensor& block, const Tensor& pinned, SlotLists groups = {});

  /// Positions count through all parameters, and then all groups.
  std::size_t size() const { return params_.size() + groups_.size(); }
  const Slots& slots(std::size_t position) const { return *placed(position).slots; }
  /// The tensor for slot `k`. An average that is kept apart has no memory here.
  Tensor tensor(std::size_t position, std::size_t k) const;
  /// The count of the optimizer's own steps.
  const Tensor& step_count() const { return step_count_; }

 private:
  struct Placed {
    std::shared_ptr<const Slots> slots;
    std::array<char*, 2> data;  ///< By whether a slot is offloaded.
  };

  const Placed& placed(std::size_t position) const {
    return position < params_.size() ? params_[position] : groups_.at(position - params_.size());
  }
  std::size_t room(const StateSlot& slot) const;
  std::size_t room(SlotLists slots, bool offloaded) const;

  Averages averages_;
  std::vector<Placed> params_, groups_;
  Tensor step_count_;
};

/// Zeroes the `blocks`, and makes each of the dense `averages` a copy of its weight. The first
/// block is on the weights' device, and the rest may be in pinned memory.
void start_state(std::span<const Tensor> blocks, std::span<const Tensor> weights,
                 std::span<const Tensor> averages, const Context& context);

}  // namespace optimcore::detail
