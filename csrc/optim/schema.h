// A rule's schema: all that the engine and the front ends know about it. It is generated from the
// rule's header (rules/rule.h), and nothing else describes the rule.
#pragma once

#include <cstddef>
#include <cstring>
#include <functional>
#include <memory>
#include <new>
#include <span>
#include <string_view>
#include <type_traits>
#include <vector>

#include "core/check.h"
#include "optim/option_value.h"
#include "optim/state/slots.h"

namespace optimcore::detail {

struct Schema;
class Stages;

/// A pair of numbers, whose first may be unset.
struct OptionalPair {
  std::optional<double>& first;
  double& second;
};

/// One value, or else a list that takes its place unless it is empty.
template <class T>
struct OneOrList {
  T& one;
  ShortList<T>& list;
};

using Triple = std::array<double, 3>;

/// One option in a rule's options struct.
struct Field {
  enum class Type : std::uint8_t {
    number,
    optional_number,
    integer,
    optional_integer,
    pair,
    triple,
    scalar,
    choice,
    flag,
    optional_flag,
    option_value,
    // Each of these has two members.
    optional_pair,
    integer_or_list,
    triple_or_list
  };

  const char* name;
  Type type;
  std::size_t offset, size;  ///< In bytes, over both members if it has two.
  std::size_t second_offset = 0;
  Range range = {};                       ///< An `optional` enum's first value is None in Python.
  std::vector<const char*> choices = {};  ///< The names of an enum's values, or of the `presets`.
  std::vector<ShortList<Triple>> presets = {};
  bool is_static = false;  ///< For an `OptionValue`, even if it is a number.
};

/// One group's options, for any rule.
class Hyperparameters {
 public:
  template <class Options>
  Hyperparameters(const Schema& schema, const Options& options) : schema_(&schema) {
    static_assert(sizeof(Options) <= kCapacity && std::is_trivially_copyable_v<Options>);
    new (bytes_) Options(options);
  }

  const Schema& schema() const { return *schema_; }

  template <class Options>
  const Options& as() const {
    return *std::launder(reinterpret_cast<const Options*>(bytes_));
  }

  /// Calls `use` with a reference to the field's value, or with a struct of two. A choice comes as
  /// its number.
  template <class Use>
  void visit(const Field& field, Use use) {
    void* value = bytes_ + field.offset;
    void* second = bytes_ + field.second_offset;
    switch (field.type) {
      using enum Field::Type;
      case number: return use(*static_cast<double*>(value));
      case optional_number: return use(*static_cast<std::optional<double>*>(value));
      case integer: return use(*static_cast<std::int64_t*>(value));
      case optional_integer: return use(*static_cast<std::optional<std::int64_t>*>(value));
      case pair: return use(*static_cast<std::array<double, 2>*>(value));
      case triple: return use(*static_cast<Triple*>(value));
      case scalar: return use(*static_cast<Scalar*>(value));
      case choice: return use(*static_cast<std::uint8_t*>(value));
      case flag: return use(*static_cast<bool*>(value));
      case optional_flag: return use(*static_cast<std::optional<bool>*>(value));
      case option_value: return use(*static_cast<OptionValue*>(value));
      case optional_pair:
        return use(OptionalPair{*static_cast<std::optional<double>*>(value),
                                *static_cast<double*>(second)});
      case integer_or_list: return use(one_or_list<std::int64_t>(value, second));
      case triple_or_list: return use(one_or_list<Triple>(value, second));
    }
  }

  Scalar& lr();
  void allow_negative_lr() { negative_lr_allowed_ = true; }

  void copy_field(const Field& field, const Hyperparameters& from) {
    std::memcpy(bytes_ + field.offset, from.bytes_ + field.offset, field.size);
  }

  /// Refuses invalid values, and reads any that are in host memory, as kernels cannot. Messages
  /// name the group as `option_name` does.
  void validate(Checker& check, std::size_t group);

  /// Refuses a parameter, at `position`, whose shape these valid options do not suit.
  void check_shape(const Checker& check, std::size_t position, const Dims& shape) const;

  /// The same for its dtype.
  void check_dtype(const Checker& check, std::size_t position, DType dtype) const;
  /// Refuses a value of the rule's `shared_options` that the `first` group does not have.
  void check_agreement(const Checker& check, std::size_t group, const Hyperparameters& first);

  /// Whether a weight of this shape follows the rule itself, and not its `fallback`.
  bool takes(const Dims& shape) const;
  Hyperparameters fallback() const;
  /// Whichever of the two that weight follows.
  Hyperparameters for_shape(const Dims& shape) const { return takes(shape) ? *this : fallback(); }

  StateDeclaration declaration() const;
  /// Whether a stage reduces over each tensor, so that a shard alone gives a wrong result.
  bool needs_whole_tensors() const;

  /// As plain numbers, and back. All that are tensors, such as `lr`, are given separately.
  void pack(std::vector<double>& numbers);
  void unpack(std::span<const double>& numbers, const Scalar& rate);
  /// The field that the `k`-th of those belongs to, and where in the options it lies. The field
  /// is null unless that number is a double.
  std::pair<const Field*, std::uint32_t> packed_number(std::size_t k);

 private:
  /// Room for the largest options of any rule.
  static constexpr std::size_t kCapacity = 896;

  template <class T>
  static OneOrList<T> one_or_list(void* one, void* list) {
    return {*static_cast<T*>(one), *static_cast<ShortList<T>*>(list)};
  }

  const Schema* schema_;
  bool negative_lr_allowed_ = false;
  alignas(double) std::byte bytes_[kCapacity] = {};
};

struct Schema {
  const char* name;
  std::vector<Field> fields;
  bool always_needs_whole_tensors;  ///< As in `Hyperparameters`, whatever the options.
  /// Whether a stage reduces over all tensors, so that some of them alone give a wrong result.
  bool needs_all_tensors;
  bool has_group_state;
  /// The options that must be the same in all groups.
  std::vector<const char*> shared_options;

  std::function<Hyperparameters()> defaults;
  void (*declare)(const Hyperparameters&, StateDeclaration&);
  /// Why these options cannot be used together, or on weights of that dtype. Null if they can.
  const char* (*conflict)(const Hyperparameters&);
  const char* (*dtype_conflict)(const Hyperparameters&, DType);
  std::unique_ptr<Stages> (*make_stages)();

  // Null unless the rule is for some shapes only, as Muon is for matrices.
  std::int64_t (*least_rank)(const Hyperparameters&) = nullptr;
  /// The options of the rule that takes all other weights.
  Hyperparameters (*fallback)(const Hyperparameters&) = nullptr;
  /// What is wrong with a shape that it takes, if anything.
  std::string (*misfit)(const Hyperparameters&, const Dims& shape) = nullptr;

  bool is_traced = false;  ///< It is written in Python (optim/program).

  /// Null if there is none of that name.
  const Field* field(std::string_view field_name) const;
};

std::span<const Schema* const> all_schemas();
/// Also finds those that only optimcore.jax uses, and traced ones by their keys. Throws ValueError
/// if there is none of that name.
const Schema& schema_named(std::string_view name);

inline bool Hyperparameters::takes(const Dims& shape) const {
  return schema_->least_rank == nullptr || std::ssize(shape) >= schema_->least_rank(*this);
}

/// How messages name a hyperparameter of group `group`, which is `Name::kWhole` for a lone one.
inline Name option_name(std::size_t group, const char* field) {
  return group == Name::kWhole ? Name{field} : Name{"groups", group, field};
}

/// The `group` for `option_name`, of one among `count`.
inline std::size_t group_label(std::size_t group, std::size_t count) {
  return count > 1 ? group : Name::kWhole;
}

}  // namespace optimcore::detail
