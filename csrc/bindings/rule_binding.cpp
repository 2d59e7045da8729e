#include "bindings/rule_binding.h"

#include "bindings/values.h"
#include "ops/options.h"
#include "rules/list.h"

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
  void operator()(std::array<double, 2>& field, Range /*range*/) const {
    field = read_pair(call.check(), value, name);
  }
  void operator()(Scalar& field, Range /*range*/) const {
    field = read_scalar(call, call.hold(value), name);
  }
  template <class Choice, std::size_t kCount>
  void operator()(Choice& field, const std::array<const char*, kCount>& names) const {
    field = static_cast<Choice>(read_choice(call.check(), value, name, names));
  }
  void operator()(bool& field) const { field = read_flag(call.check(), value, name); }
};

template <class Rule>
class BoundRule final : public RuleBinding {
 public:
  const char* name() const override { return Rule::name; }

  detail::MomentNames check(Call& call, const py::dict& defaults, py::handle overrides,
                            std::size_t group) const override {
    Options options;
    read(call, defaults, Name::kWhole, options);
    for (const py::handle values : overrides) read(call, values, group, options);
    return Rule::moments(detail::checked<Rule>(call.check(), options, group));
  }

  void step(Call& call, std::span<const Parameter> params, const py::dict& defaults,
            const py::list& groups, const StepOptions& options) const override {
    Options common;
    read(call, defaults, Name::kWhole, common);
    std::vector<Options> resolved(groups.size(), common);
    for (std::size_t g = 0; g < resolved.size(); ++g) {
      for (const py::handle values : py::list(groups[g])) read(call, values, g, resolved[g]);
    }
    call.run([&](const Context& context) { optimcore::step(params, resolved, options, context); });
  }

 private:
  using Options = typename Rule::Options;

  static void read(Call& call, py::handle values, std::size_t group, Options& options) {
    for (const auto [key, value] : py::reinterpret_borrow<py::dict>(values)) {
      const auto wanted = key.template cast<std::string_view>();
      bool known = false;
      Rule::fields(options, [&, given = value](const char* field, auto&&... description) {
        if (wanted != field) return;
        FieldReader{call, given, detail::option_name(group, field)}(description...);
        known = true;
      });
      if (known) continue;
      const std::string field(wanted);
      call.check().fail<TypeError>({field.c_str()}, "is not a hyperparameter that a group can set");
    }
  }
};

}  // namespace

std::unique_ptr<RuleBinding> RuleBinding::named(const std::string& name) {
#define OPTIMCORE_MATCH(Rule) \
  if (name == detail::Rule::name) return std::make_unique<BoundRule<detail::Rule>>();
  OPTIMCORE_RULES(OPTIMCORE_MATCH)
  throw py::value_error("there is no rule named " + name);
}

}  // namespace optimcore::bindings
