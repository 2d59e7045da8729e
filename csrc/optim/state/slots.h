// Slots: the tensors of state that belong to one parameter.
//
// A rule declares its own (`SlotSpec`). With a group's storage options that makes a
// `StateDeclaration`, and with a weight's shape and dtype the `Slots` that everything else loops
// over to allocate, check, convert and save state.
//
// Zeros are always a valid start: in a parameter's first step they stand for the initial values.
#pragma once

#include <optional>
#include <vector>

#include "optim/state/encodings/encoding.h"
#include "optimcore/optimizers.h"

namespace optimcore::detail {

/// The shape of a statistic for a weight of this shape, or none if that weight does without it.
/// But for those below, it is the weight's with 1 for some axes.
using ShapeFunction = std::optional<Dims> (*)(const Dims& weight, std::int64_t argument);

std::optional<Dims> scalar_shape(const Dims& weight, std::int64_t unused);
/// Every `step`-th element, in row-major order.
std::optional<Dims> flat_slice_shape(const Dims& weight, std::int64_t step);
/// The weight's, without the axis that is this far from the end, counting from 1.
std::optional<Dims> shape_without_axis(const Dims& weight, std::int64_t axis);
/// The weight's own. Such a statistic may have any layout, and all others are row-major.
std::optional<Dims> weight_shape(const Dims& weight, std::int64_t unused);

/// A rule's declaration of a moment, which has a value for each weight, or of a statistic, which
/// has a `shape` of its own and is never compressed.
struct SlotSpec {
  const char* name;
  /// It is never negative, so int8 needs no sign bit.
  bool square = false;
  /// Set if an option switches it on. It may then be added to a run, or lack from a checkpoint.
  std::optional<bool> used_if = {};
  /// How far `state_dtype` may compress it.
  StateDType coarsest = StateDType::int8;
  /// For one that an option switches on: the formula takes it to be as old as the count.
  bool is_bias_corrected = false;
  /// The first gradient or weight is copied into it, so adding it to a run starts the count again.
  bool from_first_step = false;
  /// A group's statistic that holds a number of steps.
  bool is_count = false;
  double initial = 0;
  ShapeFunction shape = nullptr;
  std::int64_t shape_argument = 0;
  /// A statistic is float64, or else has the dtype that its weight is computed in.
  bool always_float64 = true;
  /// A statistic that may be left unbound, and then reads as zeros.
  bool may_be_absent = false;

  constexpr bool is_used() const { return used_if.value_or(true); }
  /// Whether it is right only if it has had every step that is counted. Adding such a slot to a
  /// run starts all of the parameter's state again, and pausing it discards it.
  constexpr bool is_tied_to_count() const { return !used_if.has_value() || is_bias_corrected; }
  bool operator==(const SlotSpec&) const = default;
};

/// Who decides how state is stored: the group's options, or another library that has made it.
enum class StateFormat : std::uint8_t {
  by_options,
  like_weight,    ///< Moments, and statistics that are as large, are bfloat16 if their weight is.
  block_dynamic,  ///< Moments are bitsandbytes' codes.
};

/// A bit for each of a rule's moments and statistics.
struct UsedSlots {
  unsigned moments = 0, statistics = 0;

  bool operator==(const UsedSlots&) const = default;
};

/// What only tracing shows of a rule that is written in Python. Both may throw what that does.
class TracedRule {
 public:
  virtual ~TracedRule() = default;

  virtual UsedSlots used_slots(std::size_t rank) const = 0;
  /// Whether it treats each element by itself, and so can step any part of a tensor.
  virtual bool is_elementwise() const = 0;
};

/// All that a group's options say about its state.
struct StateDeclaration {
  const char* rule = nullptr;
  std::vector<SlotSpec> moments, statistics;
  std::vector<SlotSpec> group_statistics = {};  ///< float64 scalars that a group's weights share.
  WeightUpdate weight_update = WeightUpdate::master;
  StateDType state_dtype = StateDType::float32, first_moment_dtype = StateDType::float32;
  bool has_average = false;
  bool offloads = false;
  /// False if the formula asks no more of the count than whether it is 1.
  bool uses_count = true;
  /// Weights of a lower rank follow the rule's fallback.
  std::int64_t least_rank = 0;
  StateFormat format = StateFormat::by_options;
  const TracedRule* traced = nullptr;

  bool operator==(const StateDeclaration&) const = default;
};

enum class Role : std::uint8_t { count, master, moment, scales, statistic, average };

struct StateSlot {
  SlotSpec spec;
  Role role;
  /// Which of the rule's moments or statistics it is. Scales have their moment's number.
  int number = 0;
  Encoding encoding = Encoding::full;
  /// The shape, the dtype, the device and the fastest strides, without memory.
  Tensor layout;
  /// Its weight is on a GPU, and it is in pinned host memory.
  bool is_offloaded = false;
  /// What `state_dtype` asks for, which may be coarser than its `encoding`.
  Encoding asked = Encoding::full;

  /// Whether its axes are its weight's, so that it is sharded with that.
  bool follows_weight() const {
    if (role != Role::statistic) return role != Role::count && role != Role::scales;
    return spec.shape != scalar_shape && spec.shape != flat_slice_shape;
  }
};

/// The count comes first, and any average last.
using Slots = std::vector<StateSlot>;

Slots slots_for(const StateDeclaration& declaration, const Tensor& weight);
Slots group_slots_for(const StateDeclaration& declaration, Device device);

/// The axes of its weight that a statistic which follows it lacks, or has with length 1 whatever
/// the weight's shape. A negative one counts from the end.
Dims summed_axes(const StateSlot& slot);

/// The name of the scales of moment `number`.
const char* scales_name(int number);

}  // namespace optimcore::detail
