#include "optim/program/traced_schema.h"

#include "optim/muon/orthogonalize.h"
#include "optim/program/options.h"
#include "optim/rule_schema.h"

namespace optimcore::detail::program {
namespace {

using Options = Interpreted::Options;

SlotSpec spec_of(const RuleDefinition::State& state) {
  using enum RuleDefinition::State::Shape;
  SlotSpec spec{.name = state.name.c_str(), .square = state.square, .initial = state.initial};
  if (!state.compress) spec.coarsest = StateDType::float32;
  if (state.shape == weight) return spec;
  spec.shape = state.shape == scalar ? scalar_shape : shape_without_axis;
  spec.shape_argument = state.shape == columns ? 2 : 1;
  spec.always_float64 = state.shape == scalar;
  return spec;
}

bool are_equal(const Program& a, const Program& b) {
  const auto bits = [](double x) { return as_bits(x); };
  return a.stages == b.stages && a.arrays == b.arrays && a.knows_shape == b.knows_shape &&
         std::ranges::equal(a.constants, b.constants, {}, bits, bits) && a.iterations.empty();
}

class TracedSchema : public Schema {
 public:
  explicit TracedSchema(RuleDefinition given) : Schema{}, definition_(std::move(given)) {
    name = states_.rule = definition_.name.c_str();
    is_traced = true;
    for (const RuleDefinition::State& state : definition_.states) {
      const SlotSpec spec = spec_of(state);
      (spec.shape == nullptr ? states_.moments : states_.statistics).push_back(spec);
    }
    if (states_.moments.size() > kMostMoments || states_.statistics.size() > kMostStatistics ||
        definition_.options.size() > kMostOptions ||
        definition_.defaults.size() != definition_.options.size())
      throw ValueError(definition_.name + " has too many states or options");

    Options o{.lr = definition_.lr, .storage = {}};
    std::ranges::copy(definition_.defaults, o.values.begin());
    collect_fields(o);
    defaults = [this, o] { return Hyperparameters(*this, o); };
    declare = [](const Hyperparameters& group, StateDeclaration& out) {
      of(group).declare_for(group.as<Options>(), out);
    };
    conflict = [](const Hyperparameters&) -> const char* { return nullptr; };
    dtype_conflict = [](const Hyperparameters&, DType) -> const char* { return nullptr; };
    make_stages = program::make_stages;
    misfit = [](const Hyperparameters& group, const Dims& shape) {
      const Program& traced = of(group).variant(group.as<Options>()).program(shape.size());
      for (const Hyperparameters& iteration : traced.iterations) {
        if (std::string problem = orthogonalize_misfit(iteration, shape); !problem.empty())
          return problem;
      }
      return std::string();
    };
  }

 private:
  static const TracedSchema& of(const Hyperparameters& group) {
    return static_cast<const TracedSchema&>(group.schema());
  }

  void collect_fields(const Options& o) {
    FieldCollector field{&o};
    field("lr", o.lr, Interpreted::kLearningRates);
    for (std::size_t k = 0; const RuleDefinition::Option& option : definition_.options)
      field(option.name.c_str(), o.values[k++], option.range, option.is_static);
    collect_common_fields(o, field);
    field("optax.is_on", o.has_narrow_scalars);
    fields = std::move(field.fields);
  }

  const Variant& variant(const Options& o) const {
    Kinds kinds(definition_.options.size());
    for (std::size_t k = 0; k < kinds.size(); ++k) kinds[k] = o.values[k].kind;
    const std::scoped_lock lock(mutex_);
    return variants_.try_emplace(kinds, definition_, states_, kinds).first->second;
  }

  void declare_for(const Options& o, StateDeclaration& out) const {
    out = states_;
    out.traced = &variant(o);
    declare_storage(o.storage, out);
    for (SlotSpec& spec : out.statistics)
      spec.always_float64 = spec.always_float64 && !o.has_narrow_scalars;
  }

  RuleDefinition definition_;
  StateDeclaration states_;
  mutable std::mutex mutex_;
  mutable std::map<Kinds, Variant> variants_;
};

struct Registry {
  std::mutex mutex;
  std::map<std::string, TracedSchema, std::less<>> schemas;
};

/// It is never destroyed, as it holds Python's objects.
Registry& registry() {
  static auto* const kRegistry = new Registry;
  return *kRegistry;
}

}  // namespace

const Program& Variant::program(std::size_t rank) const {
  std::unique_lock lock(mutex_);
  if (const auto found = programs_.find(rank); found != programs_.end()) return *found->second;
  lock.unlock();  // Tracing takes the GIL, which another thread may hold as it waits here.
  Program checked = definition_.trace(kinds_, rank);
  validate(checked, states_, rank);
  lock.lock();
  for (const auto& [other_rank, other] : programs_) {
    if (are_equal(*other, checked)) return *programs_.try_emplace(rank, other).first->second;
  }
  return *programs_.try_emplace(rank, std::make_shared<Program>(std::move(checked))).first->second;
}

bool Variant::is_elementwise() const {
  // A rule that never looks at the rank has one program for all ranks, so any trace will do.
  std::unique_lock lock(mutex_);
  const std::size_t rank = programs_.empty() ? 2 : programs_.begin()->first;
  lock.unlock();
  return program(rank).is_elementwise;
}

const Schema& define(RuleDefinition&& definition) {
  const std::scoped_lock lock(registry().mutex);
  const std::string key = definition.key;
  const auto [place, is_new] = registry().schemas.try_emplace(key, std::move(definition));
  if (!is_new) throw ValueError("there is already a rule with the key " + key);
  return place->second;
}

const Schema* find_defined(std::string_view key) {
  const std::scoped_lock lock(registry().mutex);
  const auto found = registry().schemas.find(key);
  return found != registry().schemas.end() ? &found->second : nullptr;
}

}  // namespace optimcore::detail::program
