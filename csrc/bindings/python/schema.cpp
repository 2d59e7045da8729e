// What Python asks of a rule's schema, without stepping anything.
#include <pybind11/stl.h>

#include "bindings/python/bind.h"
#include "bindings/python/hyperparameters.h"
#include "core/layout.h"
#include "optim/engine.h"
#include "optim/state/recode.h"

namespace optimcore::bindings {
namespace {

py::dict defaults_of(const Schema& schema) {
  py::dict values;
  Hyperparameters group = schema.defaults();
  for (const detail::Field& field : schema.fields) {
    if (std::string_view(field.name).starts_with("optax.")) continue;
    group.visit(field, [&]<class T>(const T& value) {
      if constexpr (std::is_same_v<T, Scalar>) {
        values[field.name] = value.value;
      } else if constexpr (std::is_same_v<T, std::uint8_t>) {
        const bool is_none = field.range.optional && value == 0;
        values[field.name] = is_none ? nullptr : field.choices[value];
      } else if constexpr (std::is_same_v<T, detail::OptionalPair>) {
        values[field.name] = std::pair(value.first, value.second);
      } else if constexpr (std::is_same_v<T, detail::OptionValue>) {
        values[field.name] = to_python(value);
      } else if constexpr (requires { value.one; }) {
        values[field.name] = value.one;
      } else {
        values[field.name] = value;
      }
    });
  }
  return values;
}

/// The group as numbers for XLA's handler, and where each field that can be traced starts in them.
std::pair<std::vector<double>, py::dict> pack(const Schema& schema, const py::dict& values) {
  Call call(schema.name);
  Hyperparameters group = checked_group(call, schema, values);
  std::vector<double> numbers;
  group.pack(numbers);
  py::dict places;
  for (std::size_t k = numbers.size(); k-- > 0;) {
    if (const detail::Field* field = group.packed_number(k).first) places[field->name] = k;
  }
  return {numbers, places};
}

/// Of a row-major weight.
py::list slots(const Schema& schema, const py::dict& values, const std::vector<std::int64_t>& shape,
               const std::string& dtype) {
  Call call(schema.name);
  const Hyperparameters group =
      checked_group(call, schema, values, Name::kWhole, OtherKeys::ignored);
  const Tensor weight = detail::layout_of(detail::dtype_named(dtype).value(), Dims(shape));
  return describe(detail::slots_for(group.for_shape(weight.shape).declaration(), weight));
}

Hyperparameters unchecked_group(const Schema& schema, const py::dict& values) {
  Call call(schema.name);
  return read_group(call, schema.defaults(), values, Name::kWhole, OtherKeys::ignored);
}

py::list group_slots(const Schema& schema, const py::dict& values) {
  return describe(detail::group_slots_for(unchecked_group(schema, values).declaration(), {}));
}

/// The slots of the rule and of its fallback, whether or not these options use them. Each name has
/// whether they do, and whether the slot is tied to the count.
py::dict declared_slots(const Schema& schema, const py::dict& values) {
  const Hyperparameters group = unchecked_group(schema, values);
  py::dict found;
  for (const Hyperparameters& each : {group, schema.fallback ? group.fallback() : group}) {
    const detail::StateDeclaration declaration = each.declaration();
    for (const auto* specs : {&declaration.moments, &declaration.statistics}) {
      for (const detail::SlotSpec& spec : *specs)
        found[spec.name] = std::pair(spec.is_used(), spec.is_tied_to_count());
    }
  }
  return found;
}

/// int16 values stand for the bits of bfloat16, which numpy lacks. A shard's scales may be padded.
void recode(const py::object& source, const py::object& source_scales, const py::object& target,
            const py::object& target_scales, bool square) {
  Call call("recode");
  const auto read = [&](py::handle values, py::handle scales, Use use, const char* name) {
    detail::EncodedTensor side;
    call.read(values, use, {name}, side.values);
    if (side.values.dtype == DType::int16) side.values.dtype = DType::bfloat16;
    if (scales.is_none()) return side;
    Tensor& all = side.scales.emplace();
    call.read(scales, use, {name}, all);
    const std::int64_t needed = detail::ceil_div(side.values.size(), std::int64_t{kStateBlock});
    if (detail::is_row_major(all))
      all = view(all.data, all.dtype, {std::min(needed, all.size())}, all.device);
    return side;
  };
  const detail::EncodedTensor to = read(target, target_scales, Use::write, "target");
  const detail::EncodedTensor from = read(source, source_scales, Use::read, "source");
  call.run([&](const Context& context) { detail::recode(from, to, square, context); });
}

}  // namespace

void bind_schema(py::module_& module) {
  py::class_<Schema>(module, "Schema")
      .def_readonly("name", &Schema::name)
      .def_readonly("is_traced", &Schema::is_traced)
      .def("needs_whole_tensors",
           [](const Schema& schema, const py::dict& values) {
             return schema.is_traced ? unchecked_group(schema, values).needs_whole_tensors()
                                     : schema.always_needs_whole_tensors;
           })
      .def_readonly("needs_all_tensors", &Schema::needs_all_tensors)
      .def_readonly("has_group_state", &Schema::has_group_state)
      .def_readonly("shared_options", &Schema::shared_options)
      .def("group_slots", &group_slots)
      .def("defaults", &defaults_of)
      .def("pack", &pack)
      .def("slots", &slots)
      .def("declared_slots", &declared_slots);
  py::dict schemas;
  for (const Schema* schema : detail::all_schemas())
    schemas[schema->name] = py::cast(schema, py::return_value_policy::reference);
  module.attr("schemas") = schemas;
  module.def("schema_named", &detail::schema_named, py::return_value_policy::reference);
  module.def("recode", &recode);
}

}  // namespace optimcore::bindings
