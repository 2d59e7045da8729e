#include "optim/schema.h"

#include <utility>

#include "optim/program/traced_schema.h"
#include "optim/rules/list.h"

namespace optimcore::detail {
namespace {

/// A schedule that decays to zero can miss it by its own rounding, up to this much.
constexpr double kScheduleRounding = 1e-9;

struct FieldCheck {
  Checker& check;
  const Field& field;
  Name name;
  bool negative_allowed;

  void operator()(double value) const { check.number(name, value, field.range); }
  template <std::size_t kCount>
  void operator()(const std::array<double, kCount>& values) const {
    for (const double value : values) (*this)(value);
  }
  void operator()(std::int64_t value) const { (*this)(static_cast<double>(value)); }
  template <class T>
  void operator()(const std::optional<T>& value) const {
    if (value) (*this)(*value);
  }
  void operator()(OptionalPair pair) const {
    (*this)(pair.first);
    (*this)(pair.second);
  }
  template <class T>
  void operator()(OneOrList<T> values) const {
    (*this)(values.one);
    for (const T& value : values.list) (*this)(value);
  }
  void operator()(const OptionValue& value) const {
    for (int k = 0; k < value.count(); ++k) (*this)(value.numbers[k]);
  }
  void operator()(Scalar& scalar) const {
    const bool readable = !scalar.device.is_cuda() && is_floating(scalar.dtype);
    if (readable && read(scalar) < 0 && read(scalar) > -kScheduleRounding) scalar = 0.0;
    scalar = check.scalar(name, scalar, negative_allowed ? kFinite : field.range);
  }
  void operator()(std::uint8_t choice) const {
    if (choice >= field.choices.size()) check.fail(name, "must be one of its enumerators");
  }
  void operator()(bool /*flag*/) const {}
};

/// Replaces each number in the fields, but for scalars, by `exchange(number, field)`. None is NaN.
/// A double is passed by reference, where it lies.
template <class Exchange>
struct FieldExchange {
  Exchange& exchange;
  const Field& field;

  void operator()(double& value) const { value = exchange(value, field); }
  template <std::integral T>
  void operator()(T& value) const {
    value = static_cast<T>(exchange(static_cast<double>(value), field));
  }
  void operator()(std::optional<double>& value) const {
    const double number = value ? exchange(*value, field) : exchange(NAN, field);
    value = std::isnan(number) ? std::nullopt : std::optional(number);
  }
  template <std::integral T>
  void operator()(std::optional<T>& value) const {
    const double number = exchange(value ? static_cast<double>(*value) : NAN, field);
    value = std::isnan(number) ? std::nullopt : std::optional(static_cast<T>(number));
  }
  template <std::size_t kCount>
  void operator()(std::array<double, kCount>& values) const {
    for (double& value : values) (*this)(value);
  }
  void operator()(OptionalPair pair) const {
    (*this)(pair.first);
    (*this)(pair.second);
  }
  template <class T>
  void operator()(OneOrList<T> values) const {
    (*this)(values.one);
    std::vector<T> entries(values.list.begin(), values.list.end());
    std::size_t size = entries.size();
    (*this)(size);
    entries.resize(size);
    values.list = {};
    for (T& entry : entries) {
      (*this)(entry);
      values.list.push_back(entry);
    }
  }
  void operator()(OptionValue& value) const {
    (*this)(value.numbers);
    (*this)(value.kind);
  }
  void operator()(Scalar& /*scalar*/) const {}
};

template <class Exchange>
void exchange_numbers(Hyperparameters& group, Exchange exchange) {
  for (const Field& field : group.schema().fields)
    group.visit(field, FieldExchange<Exchange>{exchange, field});
}

}  // namespace

void Hyperparameters::validate(Checker& check, std::size_t group) {
  for (const Field& field : schema_->fields)
    visit(field, FieldCheck{check, field, option_name(group, field.name), negative_lr_allowed_});
  if (const char* conflict = schema_->conflict(*this)) {
    check.fail(group == Name::kWhole ? Name{"the hyperparameters"} : Name{"groups", group},
               std::string("cannot be used: ") + conflict);
  }
}

void Hyperparameters::check_shape(const Checker& check, std::size_t position,
                                  const Dims& shape) const {
  if (schema_->misfit == nullptr || !takes(shape)) return;
  if (const std::string problem = schema_->misfit(*this, shape); !problem.empty())
    check.fail({"params", position}, problem);
}

void Hyperparameters::check_dtype(const Checker& check, std::size_t position, DType dtype) const {
  if (const char* conflict = schema_->dtype_conflict(*this, dtype))
    check.fail({"params", position}, "is " + to_text(dtype) + ", " + conflict);
}

void Hyperparameters::check_agreement(const Checker& check, std::size_t group,
                                      const Hyperparameters& first) {
  for (const char* name : schema_->shared_options) {
    const Field& field = *schema_->field(name);
    visit(field, [&]<class T>(const T& own) {
      if constexpr (std::equality_comparable<T>) {
        if (own == *std::launder(reinterpret_cast<const T*>(first.bytes_ + field.offset))) return;
      }
      check.fail(option_name(group, name),
                 "must be that of the first group, as all share one estimate: set it for all");
    });
  }
}

Hyperparameters Hyperparameters::fallback() const {
  Hyperparameters other = schema_->fallback(*this);
  other.negative_lr_allowed_ = negative_lr_allowed_;
  return other;
}

StateDeclaration Hyperparameters::declaration() const {
  StateDeclaration declaration;
  schema_->declare(*this, declaration);
  return declaration;
}

bool Hyperparameters::needs_whole_tensors() const {
  return schema_->is_traced ? !declaration().traced->is_elementwise()
                            : schema_->always_needs_whole_tensors;
}

void Hyperparameters::pack(std::vector<double>& numbers) {
  exchange_numbers(
      *this, [&](double number, const Field& /*field*/) { return numbers.emplace_back(number); });
}

void Hyperparameters::unpack(std::span<const double>& numbers, const Scalar& rate) {
  exchange_numbers(*this, [&](double /*old*/, const Field& /*field*/) {
    if (numbers.empty()) throw ValueError("the hyperparameters were packed for another rule");
    return std::exchange(numbers, numbers.subspan(1)).front();
  });
  lr() = rate;
}

std::pair<const Field*, std::uint32_t> Hyperparameters::packed_number(std::size_t k) {
  std::pair<const Field*, std::uint32_t> found{};
  exchange_numbers(*this, [&](const double& number, const Field& field) {
    const auto offset =
        reinterpret_cast<std::uintptr_t>(&number) - reinterpret_cast<std::uintptr_t>(bytes_);
    if (k-- == 0 && offset < kCapacity) found = {&field, offset};
    return number;
  });
  return found;
}

Scalar& Hyperparameters::lr() {
  return *std::launder(reinterpret_cast<Scalar*>(bytes_ + schema_->field("lr")->offset));
}

const Field* Schema::field(std::string_view field_name) const {
  for (const Field& candidate : fields) {
    if (field_name.starts_with(*candidate.name) && field_name == candidate.name) return &candidate;
  }
  return nullptr;
}

std::span<const Schema* const> all_schemas() {
#define OPTIMCORE_SCHEMA(Rule, kind) &schema_of(Rule##Options{}),
  static const std::array kSchemas = {OPTIMCORE_RULES(OPTIMCORE_SCHEMA)};
  return kSchemas;
}

const Schema& schema_named(std::string_view name) {
  for (const Schema* schema : all_schemas()) {
    if (name == schema->name) return *schema;
  }
  if (name == optax_adafactor_schema().name) return optax_adafactor_schema();
  if (const Schema* traced = program::find_defined(name)) return *traced;
  throw ValueError("there is no rule named " + std::string(name));
}

}  // namespace optimcore::detail
