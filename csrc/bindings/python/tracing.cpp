// What optimcore.jax asks of the core while it traces, when there are shapes but no data.
#include <pybind11/stl.h>

#include "bindings/python/bind.h"
#include "bindings/python/rule_binding.h"
#include "bindings/python/values.h"
#include "grad/measuring.h"

namespace optimcore::bindings {
namespace {

/// Returns the checked groups as numbers, and the names of the moments that the first needs.
py::tuple pack_groups(const std::string& name, const py::list& groups) {
  const auto rule = RuleBinding::named(name);
  Call call(rule->name());
  rule->reset(call, groups.size(), {});
  for (std::size_t g = 0; g < groups.size(); ++g) {
    rule->read(call, g, py::dict(groups[g]), Name::kWhole, RuleBinding::Others::refused);
    rule->check(call.check(), g, Name::kWhole);
  }
  std::vector<std::string> moments;
  for (const char* moment : rule->needs(0).moments) {
    if (moment != nullptr) moments.emplace_back(moment);
  }
  return py::make_tuple(rule->pack(), moments, rule->takes_norms());
}

/// Returns `axis` as integers for a call, and the axes that a unit of this shape spans.
py::tuple unit_axes(const std::vector<std::int64_t>& shape, const py::object& axis) {
  Call call("unitwise_norm");
  const UnitAxes axes = read_axes(call.check(), axis);
  const detail::ReducedAxes reduced(call.check(), {"an array"},
                                    detail::layout_of(DType::float32, Dims(shape)), axes);
  std::vector<int> encoded = {static_cast<int>(axes.kind)};
  encoded.insert(encoded.end(), axes.axes.begin(), axes.axes.end());
  std::vector<int> spanned;
  for (int k = 0; k < static_cast<int>(shape.size()); ++k) {
    if (reduced(k)) spanned.push_back(k);
  }
  return py::make_tuple(encoded, spanned);
}

}  // namespace

void bind_tracing(py::module_& module) {
  module.def("pack_groups", &pack_groups);
  module.def("unit_axes", &unit_axes);
}

}  // namespace optimcore::bindings
