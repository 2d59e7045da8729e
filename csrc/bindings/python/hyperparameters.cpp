#include "bindings/python/hyperparameters.h"

#include "bindings/python/values.h"

namespace optimcore::bindings {
namespace {

/// Neither a string nor a 0-d array counts.
bool has_entries(py::handle value) {
  if (PyTuple_Check(value.ptr()) || PyList_Check(value.ptr())) return true;
  return PySequence_Check(value.ptr()) != 0 && !PyUnicode_Check(value.ptr()) &&
         !py::getattr(value, "ndim", py::int_(1)).equal(py::int_(0));
}

/// A bool counts as none.
bool is_number(py::handle value) {
  if (PyFloat_Check(value.ptr()) || PyLong_Check(value.ptr())) return !PyBool_Check(value.ptr());
  if (PyNumber_Check(value.ptr()) == 0 || has_entries(value)) return false;
  const std::string dtype = py::str(py::getattr(value, "dtype", py::none()));
  return dtype.find("bool") == std::string::npos;
}

/// The static values of rules' options, by their `OptionValue::kind`.
py::dict static_values() {
  static const py::handle kValues = py::dict().release();
  return py::reinterpret_borrow<py::dict>(kValues);
}

/// It depends only on the value's `repr`, and is exact as a double, which is how JAX passes it.
std::int64_t kind_of_static(py::handle value) {
  const py::str text = py::repr(value);
  const std::size_t hash = std::hash<std::string_view>{}(text.cast<std::string_view>());
  const py::int_ kind(hash % (std::size_t{1} << 52) + detail::OptionValue::kMostNumbers + 1);
  // A copy of a list, which its owner may change.
  if (!static_values().contains(kind))
    static_values()[kind] = PyList_Check(value.ptr()) ? value.attr("copy")()
                                                      : py::reinterpret_borrow<py::object>(value);
  return kind;
}

/// Reads one Python value into the field that it belongs to.
struct FieldReader {
  Call& call;
  py::handle given;
  const detail::Field& field;
  Name name;

  FieldReader of(py::handle entry) const { return {call, entry, field, name}; }
  py::tuple entries(std::size_t least, std::size_t most, const char* wanted) const {
    const auto must = [&] { return std::string("must ") + wanted + ", got "; };
    if (!has_entries(given)) call.check().fail<TypeError>(name, must() + type_name(given));
    py::tuple all(py::reinterpret_borrow<py::object>(given));
    if (all.size() < least || all.size() > most)
      call.check().fail(name, must() + std::to_string(all.size()));
    return all;
  }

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
    const py::tuple all =
        entries(kCount, kCount, kCount == 2 ? "be a pair of numbers" : "be three numbers");
    for (std::size_t k = 0; k < kCount; ++k) of(all[k])(value[k]);
  }
  void operator()(detail::OptionalPair pair) const {
    const py::tuple both = entries(2, 2, "be a pair of numbers");
    of(both[0])(pair.first);
    of(both[1])(pair.second);
  }
  template <class T>
  void operator()(detail::OneOrList<T> values) const {
    values.list = {};
    bool is_list = has_entries(given);
    if constexpr (std::is_same_v<T, detail::Triple>) {
      if (PyUnicode_Check(given.ptr())) {
        values.list = field.presets[read_choice(call.check(), given, name, field.choices)];
        return;
      }
      is_list = is_list && py::len(given) > 0 && has_entries(given[py::int_(0)]);
    }
    if (!is_list) return (*this)(values.one);
    constexpr std::size_t kMost = ShortList<T>::kCapacity;
    static const std::string kWanted = "list 1 to " + std::to_string(kMost) + " entries";
    for (const py::handle entry : entries(1, kMost, kWanted.c_str())) {
      T value{};
      of(entry)(value);
      values.list.push_back(value);
    }
  }
  void operator()(Scalar& value) const {
    const bool unset = field.range.optional && given.is_none();
    value = unset ? Scalar(field.range.high) : read_scalar(call, call.hold(given), name);
  }
  void operator()(std::uint8_t& value) const {
    const bool usual = given.is_none() && field.range.optional;
    value = usual ? 0 : read_choice(call.check(), given, name, field.choices);
  }
  void operator()(detail::OptionValue& value) const {
    value = read_option(call.check(), given, name, field.is_static);
  }
  void operator()(bool& value) const { value = read_flag(call.check(), given, name); }
};

}  // namespace

detail::OptionValue read_option(const Checker& check, py::handle given, Name name, bool is_static) {
  if (!is_static && is_number(given)) return {{read_number(check, given, name)}, 0};
  if (!is_static && has_entries(given)) {
    const py::tuple all(py::reinterpret_borrow<py::object>(given));
    detail::OptionValue value{{}, std::ssize(all)};
    if (!all.empty() && all.size() <= value.numbers.size() &&
        std::all_of(all.begin(), all.end(), is_number)) {
      for (std::size_t k = 0; k < all.size(); ++k)
        value.numbers[k] = read_number(check, all[k], name);
      return value;
    }
  }
  return {{}, kind_of_static(given)};
}

py::object to_python(const detail::OptionValue& value) {
  if (value.kind == 0) return py::float_(value.numbers[0]);
  if (value.count() == 0) return static_values()[py::int_(value.kind)];
  py::list numbers;
  for (int k = 0; k < value.count(); ++k) numbers.append(value.numbers[k]);
  return numbers;
}

Hyperparameters read_group(Call& call, Hyperparameters group, py::handle values, std::size_t label,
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
  return group;
}

Hyperparameters checked_group(Call& call, const Schema& schema, py::handle values,
                              std::size_t label, OtherKeys others) {
  Hyperparameters group = read_group(call, schema.defaults(), values, label, others);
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
