// Defining a rule that is written in Python, and reading the programs that its tracer gives.
#include <pybind11/stl.h>

#include "bindings/python/bind.h"
#include "bindings/python/gil.h"
#include "bindings/python/hyperparameters.h"
#include "optim/program/traced_schema.h"

namespace optimcore::bindings {
namespace {

namespace program = detail::program;

using Code = std::vector<
    std::tuple<std::uint8_t, std::uint8_t, std::uint16_t, std::uint16_t, std::uint16_t>>;

/// From optimcore.rules' `Program`. It is not validated yet.
program::Program read_program(const py::object& given) {
  program::Program read;
  for (const auto& [domain, code] :
       given.attr("stages").cast<std::vector<std::pair<std::uint8_t, Code>>>()) {
    program::Stage& stage = read.stages.emplace_back();
    stage.domain = static_cast<program::Domain>(domain);
    for (const auto& [op, to, x, y, z] : code)
      stage.code.push_back({static_cast<program::Op>(op), to, x, y, z});
  }
  read.constants = given.attr("constants").cast<std::vector<double>>();
  for (const std::uint8_t domain : given.attr("arrays").cast<std::vector<std::uint8_t>>())
    read.arrays.push_back(static_cast<program::Domain>(domain));
  for (const py::handle options : given.attr("iterations")) {
    Call call("orthogonalize");
    read.iterations.push_back(checked_group(call, detail::schema_named("Muon"), options));
  }
  read.knows_shape = given.attr("knows_shape").cast<bool>();
  return read;
}

/// Whether it is static, and its value.
py::tuple for_tracing(const detail::OptionValue& value) {
  return py::make_tuple(value.count() == 0, to_python(value));
}

detail::Range range_named(const std::string& name) {
  if (name == "non_negative") return detail::kNonNegative;
  if (name == "positive") return detail::kPositive;
  if (name == "fraction") return detail::kFraction;
  if (name == "decay") return detail::kBelowOne;
  return {-detail::kInfinity, detail::kInfinity, "a number"};
}

/// An option has its name, its default, the name of its range, and whether it is static. A state
/// has its name, the number of its shape, its initial value, `square` and `compress`.
/// `trace(values, rank)` is told whether each option is static, and its value with zeros for
/// numbers.
const Schema& define_rule(
    const std::string& name, const std::string& key, double lr,
    const std::vector<std::tuple<std::string, py::object, std::string, bool>>& options,
    const std::vector<std::tuple<std::string, std::uint8_t, double, bool, bool>>& states,
    const py::object& trace) {
  program::RuleDefinition definition{name, key, lr, {}, {}, {}, {}};
  Call call(name.c_str());
  for (const auto& [option, usual, range, is_static] : options) {
    definition.options.push_back({option, range_named(range), is_static});
    definition.defaults.push_back(read_option(call.check(), usual, {option.c_str()}, is_static));
  }
  for (const auto& [state, shape, initial, square, compress] : states) {
    using Shape = program::RuleDefinition::State::Shape;
    definition.states.push_back({state, static_cast<Shape>(shape), initial, square, compress});
  }
  definition.trace = [trace](const program::Kinds& kinds, std::size_t rank) {
    const WithGil gil;
    py::list values;
    for (const std::int64_t kind : kinds) values.append(for_tracing({{}, kind}));
    return read_program(trace(values, rank));
  };
  return program::define(std::move(definition));
}

}  // namespace

void bind_rules(py::module_& module) {
  using namespace py::literals;
  module.def("define_rule", &define_rule, py::return_value_policy::reference);
  module.def("option_for_tracing",
             [](const char* rule, const char* name, py::handle value, bool is_static) {
               return for_tracing(read_option(Call(rule).check(), value, {name}, is_static));
             });
#define OPTIMCORE_NAME(name, operands) #name,
  module.attr("rule_ops") = std::vector<std::string>{OPTIMCORE_OPS(OPTIMCORE_NAME)};
#undef OPTIMCORE_NAME
  module.attr("rule_limits") =
      py::dict("registers"_a = program::kMostRegisters,
               "scalars_in_register"_a = program::kScalarsInRegister,
               "instructions"_a = program::kMostInstructions,
               "reductions"_a = program::kMostReductions, "scalars"_a = program::kMostScalars,
               "arrays"_a = program::kMostArrays, "moments"_a = program::kMostMoments,
               "statistics"_a = program::kMostStatistics, "options"_a = program::kMostOptions);
  module.attr("rule_operands") =
      py::dict("first_scalar"_a = program::kFirstScalar, "last"_a = program::kLast,
               "nowhere"_a = program::kNowhere);
}

}  // namespace optimcore::bindings
