#include "bindings/python/hyperparameters.h"

#include "bindings/python/values.h"

namespace optimcore::bindings {
namespace {

/// Reads one Python value into the field that it belongs to.
struct FieldReader {
  Call& call;
  py::handle given;
  const detail::Field& field;
  Name name;

  void operator()(double& value) const {
    const bool unlimited = field.range.optional && given.is_none();
    value = unlimited ? field.range.high : read_number(call.check(), given, name);
  }
  void operator()(std::int64_t& value) const { value = read_integer(call.check(), given, name); }
  template <class T>
  void operator()(std::optional<T>& value) const {
    value.reset();
    if (!given.is_none()) (*this)(value.emplace());
  }
  template <std::size_t kCount>
  void operator()(std::array<double, kCount>& value) const {
    const char* wanted = kCount == 2 ? "a pair of numbers" : "three numbers";
    read_numbers(call.check(), given, name, wanted, value);
  }
  void operator()(AdafactorEps& value) const {
    value = read_adafactor_eps(call.check(), given, name);
  }
  void operator()(Scalar& value) const {
    const bool unset = field.range.optional && given.is_none();
    value = unset ? Scalar(field.range.high) : read_scalar(call, call.hold(given), name);
  }
  void operator()(std::uint8_t& value) const {
    const bool usual = given.is_none() && field.range.optional;
    value = usual ? 0 : read_choice(call.check(), given, name, field.choices);
  }
  void operator()(bool& value) const { value = read_flag(call.check(), given, name); }
  void operator()(NSCoefficients& value) const {
    value = read_ns_coefficients(call.check(), given, name);
  }
  void operator()(RowSplit& value) const { value = read_row_split(call.check(), given, name); }
};

}  // namespace

void read_group(Call& call, Hyperparameters& group, py::handle values, std::size_t label,
                OtherKeys others) {
  for (const auto [key, value] : py::reinterpret_borrow<py::dict>(values)) {
    const auto name = PyUnicode_Check(key.ptr()) ? key.cast<std::string_view>() : "";
    if (const detail::Field* field = group.schema().field(name)) {
      group.visit(*field,
                  FieldReader{call, value, *field, detail::option_name(label, field->name)});
    } else if (others == OtherKeys::refused) {
      const std::string unknown(name);
      call.check().fail<TypeError>({unknown.c_str()},
                                   "is not a hyperparameter that a group can set");
    }
  }
}

Hyperparameters checked_group(Call& call, const Schema& schema, py::handle values,
                              std::size_t label, OtherKeys others) {
  Hyperparameters group = schema.defaults();
  read_group(call, group, values, label, others);
  group.validate(call.check(), label);
  return group;
}

StepOptions read_shared(const Checker& check, py::handle values) {
  static const std::array kKeys = {interned("max_grad_norm"), interned("skip_nonfinite"),
                                   interned("seed")};
  StepOptions options;
  if (const py::object limit = values[kKeys[0]]; !limit.is_none()) {
    options.max_grad_norm = read_number(check, limit, {"max_grad_norm"});
    check.number({"max_grad_norm"}, *options.max_grad_norm, detail::kMaxGradNorm);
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

py::handle torch_key(const detail::StateSlot& slot) {
  const char* suffix = slot.layout.dtype == DType::int8 ? "_int8" : "";
  return interned((std::string(slot.spec.name) + suffix).c_str());
}

py::list describe(const detail::Slots& slots) {
  constexpr std::array kRoles = {"count", "master", "moment", "scales", "statistic", "average"};
  py::list described;
  for (const detail::StateSlot& slot : slots) {
    const detail::SlotSpec& spec = slot.spec;
    const DType asked = detail::dispatch_encoding(slot.asked, []<class E>(E) { return E::kDType; });
    described.append(py::make_tuple(
        spec.name, torch_key(slot),
        spec.is_count ? "count" : kRoles.at(static_cast<std::size_t>(slot.role)),
        detail::to_text(slot.layout.dtype), to_tuple(slot.layout.shape),
        strides_in_elements(slot.layout), spec.initial, spec.used_if.has_value(),
        detail::to_text(slot.asked == slot.encoding ? slot.layout.dtype : asked), spec.square,
        spec.from_first_step, spec.is_tied_to_count(),
        slot.role == detail::Role::moment ? detail::scales_name(slot.number) : "",
        slot.follows_weight(), to_tuple(detail::summed_axes(slot)), slot.is_offloaded));
  }
  return described;
}

}  // namespace optimcore::bindings
