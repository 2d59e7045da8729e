// The schema of a rule that is written in Python, and its programs, which are traced on demand.
#pragma once

#include <functional>
#include <map>
#include <mutex>

#include "optim/program/program.h"

namespace optimcore::detail::program {

/// The `OptionValue::kind` of each option.
using Kinds = std::vector<std::int64_t>;

struct RuleDefinition {
  struct Option {
    std::string name;
    Range range;
    bool is_static;  ///< Even if it is a number.
  };
  struct State {
    enum class Shape : std::uint8_t { weight, rows, columns, scalar };

    std::string name;
    Shape shape;
    double initial;
    bool square, compress;
  };

  std::string name;
  std::string key;  ///< For `schema_named`. No other rule may have it.
  double lr;
  std::vector<Option> options;
  std::vector<OptionValue> defaults;
  std::vector<State> states;
  std::function<Program(const Kinds&, std::size_t rank)> trace;
};

/// The rule under one choice of its static options.
class Variant final : public TracedRule {
 public:
  Variant(const RuleDefinition& definition, const StateDeclaration& states, Kinds kinds)
      : definition_(definition), states_(states), kinds_(std::move(kinds)) {}

  /// Throws whatever tracing does. Ranks with equal programs get the same one.
  const Program& program(std::size_t rank) const;

  UsedSlots used_slots(std::size_t rank) const override { return program(rank).used; }
  bool is_elementwise() const override;

 private:
  const RuleDefinition& definition_;
  const StateDeclaration& states_;
  Kinds kinds_;
  mutable std::mutex mutex_;
  mutable std::map<std::size_t, std::shared_ptr<const Program>> programs_;
};

/// The schema lives as long as the process, since compiled JAX programs refer to it by its key.
const Schema& define(RuleDefinition&& definition);

/// Null if no rule has that key.
const Schema* find_defined(std::string_view key);

std::unique_ptr<Stages> make_stages();

}  // namespace optimcore::detail::program
