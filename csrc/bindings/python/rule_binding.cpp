#include "bindings/python/rule_binding.h"

#include "bindings/python/values.h"
#include "optim/options.h"
#include "optim/rules/list.h"

namespace optimcore::bindings {
namespace {

using detail::Range;

/// Reads one Python value into the field that it belongs to.
struct FieldReader {
  Call& call;
  py::handle value;
  Name name;

  void operator()(double& field, Range range) const {
    field = range.optional && value.is_none() ? range.high : read_number(call.check(), value, name);
  }
  void operator()(std::optional<double>& field, Range /*range*/) const {
    field = value.is_none() ? std::nullopt : std::optional(read_number(call.check(), value, name));
  }
  void operator()(std::array<double, 2>& field, Range /*range*/) const {
    field = read_pair(call.check(), value, name);
  }
  void operator()(Scalar& field, Range /*range*/) const {
    field = read_scalar(call, call.hold(value), name);
  }
  template <class Choice, std::size_t kCount>
  void operator()(Choice& field, const std::array<const char*, kCount>& names) const {
    const bool usual = std::is_same_v<Choice, StateDType> && value.is_none();
    field = static_cast<Choice>(usual ? 0 : read_choice(call.check(), value, name, names));
  }
  void operator()(bool& field) const { field = read_flag(call.check(), value, name); }
};

/// Calls `exchange(number)` for each number in a field, and keeps what that returns.
template <class Exchange>
auto as_numbers(Exchange exchange) {
  return [exchange]<class Field>(const char* /*name*/, Field& field, auto&&... /*description*/) {
    if constexpr (std::is_same_v<Field, std::array<double, 2>>) {
      for (double& number : field) number = exchange(number);
    } else if constexpr (std::is_same_v<Field, double>) {
      field = exchange(field);
    } else if constexpr (std::is_scalar_v<Field>) {
      field = static_cast<Field>(static_cast<int>(exchange(static_cast<int>(field))));
    }
  };
}

template <class Rule>
class BoundRule final : public RuleBinding {
 public:
  const char* name() const override { return Rule::name; }
  bool takes_norms() const override { return detail::TrustRule<Rule>; }

  void reset(Call& call, std::size_t groups, const py::dict& defaults) override {
    groups_.assign(1, {});
    read(call, 0, defaults, Name::kWhole, Others::refused);
    groups_.resize(groups, Options(groups_[0]));
  }

  void read(Call& call, std::size_t group, py::handle values, std::size_t label,
            Others others) override {
    for (const auto [key, value] : py::reinterpret_borrow<py::dict>(values)) {
      const auto wanted = PyUnicode_Check(key.ptr()) ? key.template cast<std::string_view>() : "";
      bool known = others == Others::ignored;
      detail::each_field<Rule>(
          groups_.at(group), [&, given = value](const char* field, auto&&... description) {
            if (wanted != field) return;
            FieldReader{call, given, detail::option_name(label, field)}(description...);
            known = true;
          });
      if (known) continue;
      const std::string field(wanted);
      call.check().fail<TypeError>({field.c_str()}, "is not a hyperparameter that a group can set");
    }
  }

  void check(Checker& check, std::size_t group, std::size_t label) const override {
    detail::checked<Rule>(check, groups_.at(group), label);
  }

  detail::Needs needs(std::size_t group) const override {
    return detail::needs_of<Rule>(groups_.at(group));
  }

  std::vector<double> pack() override {
    std::vector<double> numbers;
    for (Options& group : groups_) {
      Rule::fields(group, as_numbers([&](double number) { return numbers.emplace_back(number); }));
    }
    return numbers;
  }

  void unpack(std::span<const double> numbers, const Scalar& lr, const Storage& storage) override {
    groups_.clear();
    for (std::size_t next = 0; next < numbers.size();) {
      Rule::fields(groups_.emplace_back(), as_numbers([&](double) {
                     if (next == numbers.size())
                       throw ValueError("the hyperparameters were packed for another rule");
                     return numbers[next++];
                   }));
      groups_.back().lr = lr;
      groups_.back().storage = storage;
    }
  }

  void step(detail::Part part, std::span<const Parameter> params, const StepOptions& options,
            const Context& context) const override {
    detail::step_part(part, params, groups_, options, context);
  }

 private:
  using Options = typename Rule::Options;

  std::vector<Options> groups_;
};

}  // namespace

StepOptions read_shared(const Checker& check, py::handle values) {
  static const std::array kKeys = {interned("max_grad_norm"), interned("skip_nonfinite"),
                                   interned("seed")};
  StepOptions options;
  if (const py::object limit = values[kKeys[0]]; !limit.is_none()) {
    options.max_grad_norm = read_number(check, limit, {"max_grad_norm"});
    check.number({"max_grad_norm"}, *options.max_grad_norm, detail::kLimit);
  }
  options.skip_nonfinite = read_flag(check, py::object(values[kKeys[1]]), {"skip_nonfinite"});
  const py::object seed = values[kKeys[2]];
  read_integer(check, seed, {"seed"});
  options.seed = PyLong_AsUnsignedLongLong(py::int_(seed).ptr());
  if (PyErr_Occurred() != nullptr) {
    PyErr_Clear();
    check.fail({"seed"}, "must be at least 0 and below 2**64, got " + std::string(py::str(seed)));
  }
  return options;
}

py::tuple StepAnswers::step(Call& call, const RuleBinding& rule, std::span<const Parameter> params,
                            StepOptions options) {
  std::optional<Result> norm;
  if (options.max_grad_norm || options.skip_nonfinite) {
    const bool wide = std::ranges::any_of(params, [](const Parameter& param) {
      return param.grad && param.value.dtype == DType::float64;
    });
    options.norm_out = norm.emplace(call.empty(wide ? DType::float64 : DType::float32)).tensor;
  }
  const bool can_skip = options.skip_nonfinite || options.skip_if;
  const bool reuses =
      !can_skip && never_skipped_.array && never_skipped_.tensor.device == call.device();
  const Result skipped = reuses ? never_skipped_ : call.empty(DType::boolean);
  options.skipped_out = static_cast<bool*>(skipped.tensor.data);
  call.run(
      [&](const Context& context) { rule.step(detail::Part::whole, params, options, context); });
  if (!can_skip && !reuses) never_skipped_ = skipped;
  return py::make_tuple(norm ? call.deliver(*norm) : py::none(), call.deliver(skipped));
}

std::unique_ptr<RuleBinding> RuleBinding::named(std::string_view name) {
#define OPTIMCORE_MATCH(Rule) \
  if (name == detail::Rule::name) return std::make_unique<BoundRule<detail::Rule>>();
  OPTIMCORE_RULES(OPTIMCORE_MATCH)
  throw py::value_error("there is no rule named " + std::string(name));
}

}  // namespace optimcore::bindings
