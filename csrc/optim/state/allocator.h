// State for optimizers that own theirs: every slot of many parameters, packed into a few blocks.
#pragma once

#include <memory>
#include <span>

#include "optim/engine.h"

namespace optimcore::detail {

/// Refuses weights that no step could take. `first` is the position of the first, for messages.
void check_weights(Checker& check, std::span<const Tensor> weights, std::size_t first = 0);

struct PinnedBlock {
  std::shared_ptr<void> memory;
  Tensor tensor;
};

class OwnedState {
 public:
  /// Users see the averages, so a front end may give those memory of their own.
  enum class Averages : std::uint8_t { packed, apart };

  explicit OwnedState(Averages averages) : averages_(averages) {}

  /// More parameters and their new groups, which have been checked and lack only device memory.
  struct Addition {
    std::vector<Hyperparameters> groups;
    std::vector<std::size_t> membership;
    std::vector<DType> dtypes;
    std::vector<std::size_t> ranks;
    /// For each parameter, and then for each group if the rule keeps any state for those.
    std::vector<std::shared_ptr<const Slots>> slots;
    std::size_t bytes = 0;  ///< A multiple of 8.
    PinnedBlock pinned;     ///< It has no memory unless some slot is offloaded.
  };

  /// `membership` counts among all groups, and names only the new ones.
  Addition prepare(Checker& check, std::span<const Tensor> weights,
                   std::vector<Hyperparameters> groups, std::span<const std::size_t> membership);
  /// `block` has the addition's `bytes`, and must outlive this.
  void extend(const Addition& addition, const Tensor& block);

  /// Refuses options that need other state than that which was made for group `g`. A number may
  /// switch a slot off, as a momentum of 0 does, and later on again.
  void check_suffices(const Checker& check, std::size_t g, const Hyperparameters& now) const;
  /// Refuses a weight that has left its state's device, or changed its dtype.
  void check_weight(const Checker& check, std::size_t position, const Tensor& weight) const;
  /// Binds the slots that the engine has just chosen for a parameter, but for its average.
  void bind(Engine& engine, std::size_t position) const;
  void bind_group(Engine& engine, std::size_t g) const;

  std::size_t group_count() const { return options_.size(); }
  std::size_t group_of(std::size_t position) const { return params_[position].group; }
  DType dtype_of(std::size_t position) const { return params_[position].dtype; }
  /// Positions count through all parameters, and then all groups that have state.
  std::size_t size() const { return params_.size() + groups_.size(); }
  const Slots& slots(std::size_t position) const { return *placed(position).slots; }
  /// The tensor for slot `k`. An average that is kept apart has no memory here.
  Tensor tensor(std::size_t position, std::size_t k) const;
  /// The count of the optimizer's own steps.
  const Tensor& step_count() const { return step_count_; }
  Device device() const { return step_count_.device; }
  /// All memory, for `start_state`.
  const std::vector<Tensor>& blocks() const { return blocks_; }

 private:
  struct Placed {
    std::shared_ptr<const Slots> slots;
    std::array<char*, 2> data;  ///< By whether a slot is offloaded.
    std::size_t group = 0;
    // Of the weight that it was made for.
    DType dtype = {};
    std::size_t rank = 0;
  };

  const Placed& placed(std::size_t position) const {
    return position < params_.size() ? params_[position] : groups_.at(position - params_.size());
  }
  std::size_t room(const StateSlot& slot) const;
  /// For the weights of group `g`. A traced rule's options may differ as long as their slots do
  /// not.
  bool has_same_state(StateDeclaration now, const StateDeclaration& had, std::size_t g) const;

  Averages averages_;
  MetadataCache cache_;
  std::vector<Hyperparameters> options_;  ///< As they were when their state was made.
  std::vector<Placed> params_, groups_;
  std::vector<Tensor> blocks_;
  std::vector<std::shared_ptr<void>> pinned_memory_;
  Tensor step_count_;
};

/// Zeroes the `blocks`, and makes each of the dense `averages` a copy of its weight. The first
/// block is on the weights' device, and the rest may be in pinned memory.
void start_state(std::span<const Tensor> blocks, std::span<const Tensor> weights,
                 std::span<const Tensor> averages, const Context& context);

}  // namespace optimcore::detail
