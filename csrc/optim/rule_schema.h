// Generating a rule's schema from its header.
#pragma once

#include "optim/elementwise_stages.h"
#include "optim/schema.h"
#include "optim/trust_stages.h"

namespace optimcore::detail {

/// What `Rule::fields` is given. It notes where each member lies in `options`.
struct FieldCollector {
  const void* options;
  std::vector<Field> fields = {};

  void operator()(const char* name, const double& value, Range range) {
    add(name, Field::Type::number, &value).range = range;
  }
  void operator()(const char* name, const std::optional<double>& value, Range range) {
    add(name, Field::Type::optional_number, &value).range = range;
  }
  void operator()(const char* name, const std::int64_t& value, Range range) {
    add(name, Field::Type::integer, &value).range = range;
  }
  void operator()(const char* name, const std::optional<std::int64_t>& value, Range range) {
    add(name, Field::Type::optional_integer, &value).range = range;
  }
  void operator()(const char* name, const std::array<double, 2>& value, Range range) {
    add(name, Field::Type::pair, &value).range = range;
  }
  void operator()(const char* name, const Triple& value, Range range) {
    add(name, Field::Type::triple, &value).range = range;
  }
  void operator()(const char* name, const std::optional<double>& first, const double& second,
                  Range range) {
    add(name, Field::Type::optional_pair, &first, &second).range = range;
  }
  void operator()(const char* name, const std::int64_t& one, const ShortList<std::int64_t>& list,
                  Range range) {
    add(name, Field::Type::integer_or_list, &one, &list).range = range;
  }
  /// Python may spell the list `preset` by its name.
  void operator()(const char* name, const Triple& one, const ShortList<Triple>& list, Range range,
                  const char* preset_name, const ShortList<Triple>& preset) {
    Field& field = add(name, Field::Type::triple_or_list, &one, &list);
    field.range = range;
    field.choices = {preset_name};
    field.presets = {preset};
  }
  void operator()(const char* name, const Scalar& value, Range range) {
    add(name, Field::Type::scalar, &value).range = range;
  }
  template <class Enum, std::size_t kCount>
  void operator()(const char* name, const Enum& value, std::array<const char*, kCount> choices,
                  std::optional<NoneIsFirst> none = {}) {
    static_assert(sizeof(Enum) == 1);
    Field& field = add(name, Field::Type::choice, &value);
    field.choices.assign(choices.begin(), choices.end());
    field.range.optional = none.has_value();
  }
  void operator()(const char* name, const bool& value) { add(name, Field::Type::flag, &value); }
  void operator()(const char* name, const std::optional<bool>& value) {
    add(name, Field::Type::optional_flag, &value);
  }
  void operator()(const char* name, const OptionValue& value, Range range, bool is_static) {
    Field& field = add(name, Field::Type::option_value, &value);
    field.range = range;
    field.is_static = is_static;
  }

 private:
  std::size_t offset_of(const void* member) const {
    return static_cast<const char*>(member) - static_cast<const char*>(options);
  }
  Field& add(const char* name, Field::Type type, const auto* value) {
    return fields.emplace_back(Field{name, type, offset_of(value), sizeof *value});
  }
  /// `second` must come right after `first` in the options.
  Field& add(const char* name, Field::Type type, const auto* first, const auto* second) {
    const std::size_t size = offset_of(second + 1) - offset_of(first);
    return fields.emplace_back(Field{name, type, offset_of(first), size, offset_of(second)});
  }
};

/// The options that every rule has after its own.
template <class Options>
void collect_common_fields(const Options& o, FieldCollector& field) {
  field("maximize", o.maximize);
  field("weight_update", o.storage.weight_update, std::array{"master", "stochastic", "nearest"});
  field("state_dtype", o.storage.state_dtype, std::array{"float32", "bfloat16", "int8"},
        NoneIsFirst{});
  field("ema_decay", o.storage.ema_decay, kFraction);
  // To the core "all" is "state". Moving gradients is up to the front end.
  field("offload", o.storage.offload, std::array{"none", "state", "all"}, NoneIsFirst{});
}

template <class Rule>
std::vector<Field> fields_of() {
  const typename Rule::Options o;
  FieldCollector field{&o};
  field("lr", o.lr, Rule::kLearningRates);
  Rule::fields(o, field);
  collect_common_fields(o, field);
  if constexpr (HasOptaxForm<typename Rule::Options>) o.optax.fields(field);
  return field.fields;
}

inline void declare_storage(const Storage& storage, StateDeclaration& out) {
  out.weight_update = storage.weight_update;
  out.first_moment_dtype = out.state_dtype = storage.state_dtype;
  out.has_average = storage.ema_decay.has_value();
  out.offloads = storage.offload != Offload::none;
}

template <class Rule>
void declare_state(const Hyperparameters& group, StateDeclaration& out) {
  const auto& o = group.as<typename Rule::Options>();
  const auto moments = Rule::moments(o);
  const auto statistics = Rule::statistics(o);
  const auto group_statistics = Rule::group_statistics(o);
  out.rule = Rule::name;
  out.moments.assign(moments.begin(), moments.end());
  out.statistics.assign(statistics.begin(), statistics.end());
  out.group_statistics.assign(group_statistics.begin(), group_statistics.end());
  out.traced = nullptr;
  declare_storage(o.storage, out);
  if constexpr (HasOptaxForm<typename Rule::Options>) {
    using enum OptaxForm::FirstMoment;
    if (o.optax.mu_dtype != as_state)
      out.first_moment_dtype =
          o.optax.mu_dtype == float32 ? StateDType::float32 : StateDType::bfloat16;
  }
  out.uses_count = Rule::kUsesCount;
  out.least_rank = Rule::least_rank(o);
}

template <class Rule>
Schema with_fallback(Schema schema) {
  using Options = typename Rule::Options;
  if constexpr (requires { Rule::fallback(Options{}); }) {
    schema.least_rank = [](const Hyperparameters& group) {
      return Rule::least_rank(group.as<Options>());
    };
    schema.fallback = [](const Hyperparameters& group) {
      const auto other = Rule::fallback(group.as<Options>());
      return Hyperparameters(schema_named(Rule::kFallback), other);
    };
    schema.misfit = [](const Hyperparameters& group, const Dims& shape) {
      return Rule::misfit(group.as<Options>(), shape);
    };
  }
  return schema;
}

template <class Rule, class RuleStages>
const Schema& make_schema() {
  using Options = typename Rule::Options;
  static const Schema kSchema = with_fallback<Rule>(
      {.name = Rule::name,
       .fields = fields_of<Rule>(),
       .always_needs_whole_tensors = RuleStages::kNeedsWholeTensors,
       .needs_all_tensors = Rule::kNeedsAllTensors,
       .has_group_state = kGroupStatisticCount<Rule> > 0,
       .shared_options = {Rule::kSharedOptions.begin(), Rule::kSharedOptions.end()},
       .defaults = [] { return Hyperparameters(make_schema<Rule, RuleStages>(), Options{}); },
       .declare = declare_state<Rule>,
       .conflict = [](const Hyperparameters& group) { return Rule::conflict(group.as<Options>()); },
       .dtype_conflict =
           [](const Hyperparameters& group, DType dtype) {
             return Rule::dtype_conflict(group.as<Options>(), dtype);
           },
       .make_stages = []() -> std::unique_ptr<Stages> { return std::make_unique<RuleStages>(); }});
  return kSchema;
}

#define OPTIMCORE_DEFINE_SCHEMA(Rule, RuleStages)             \
  const Schema& schema_of(const Rule##Options& /*options*/) { \
    return make_schema<Rule, RuleStages<Rule>>();             \
  }
#define OPTIMCORE_HOST_ELEMENTWISE(Rule) OPTIMCORE_DEFINE_SCHEMA(Rule, ElementwiseStages)
#define OPTIMCORE_HOST_TRUST_RATIO(Rule) OPTIMCORE_DEFINE_SCHEMA(Rule, TrustRatioStages)

}  // namespace optimcore::detail
