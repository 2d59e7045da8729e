#include "bindings/python/values.h"

#include "core/backend.h"

namespace optimcore::bindings {
namespace {

/// A number that Python can convert: an integer array of any library, or a Fraction.
double convert(const Checker& check, py::handle value, Name name) {
  const bool has_dtype = py::hasattr(value, "dtype");
  const std::string kind = has_dtype ? std::string(py::str(value.attr("dtype"))) : type_name(value);
  const bool number = has_dtype ? kind.find("int") != std::string::npos
                                : PyNumber_Check(value.ptr()) != 0 && !PyBool_Check(value.ptr());
  if (number && py::getattr(value, "ndim", py::int_(0)).equal(py::int_(0))) {
    const double converted = PyFloat_AsDouble(value.ptr());
    if (PyErr_Occurred() == nullptr) return converted;
    PyErr_Clear();
  }
  check.fail<TypeError>(name, "must be a real number or a 0-d array of one, got " + kind);
}

/// The value's address if it is a floating-point array.
std::optional<Scalar> locate(Call& call, py::handle value, Name name) {
  if (!kind_of(value).library) return std::nullopt;
  Tensor tensor;
  try {
    call.read(value, Use::read, name, tensor);
  } catch (const TypeError&) {
    return std::nullopt;
  }
  call.check().shape(name, tensor, {});
  if (!detail::is_floating(tensor.dtype)) return std::nullopt;
  if (tensor.data == nullptr) call.check().fail(name, "has no memory");
  return Scalar(tensor.data, tensor.dtype, tensor.device);
}

}  // namespace

double read_number(const Checker& check, py::handle value, Name name) {
  if (PyFloat_Check(value.ptr())) return PyFloat_AS_DOUBLE(value.ptr());
  if (PyLong_CheckExact(value.ptr())) return py::float_(py::reinterpret_borrow<py::object>(value));
  // It may be on any device, so it is read in a call of its own.
  Call own(check.operation());
  const std::optional<Scalar> found = locate(own, value, name);
  if (!found) return convert(check, value, name);
  double bytes = 0;
  own.run([&](const Context& context) {
    const detail::Backend backend(found->device, context);
    backend.copy(&bytes, found->data, size_of(found->dtype));
    backend.synchronize();
  });
  return detail::read(Scalar(&bytes, found->dtype, Device::cpu()));
}

Scalar read_scalar(Call& call, py::handle value, Name name) {
  if (!PyFloat_Check(value.ptr())) {
    if (const std::optional<Scalar> found = locate(call, value, name)) return *found;
  }
  return read_number(call.check(), value, name);
}

std::size_t read_choice(const Checker& check, py::handle value, Name name,
                        std::span<const char* const> names) {
  const bool is_text = PyUnicode_Check(value.ptr());
  for (std::size_t i = 0; is_text && i < names.size(); ++i) {
    if (PyUnicode_CompareWithASCIIString(value.ptr(), names[i]) == 0) return i;
  }
  std::string problem = "must be one of ";
  for (const char* choice : names) problem += std::string("'") + choice + "', ";
  problem += "got " + std::string(py::repr(value));
  if (is_text) check.fail(name, problem);
  check.fail<TypeError>(name, problem);
}

std::int64_t read_integer(const Checker& check, py::handle value, Name name) {
  if (PyIndex_Check(value.ptr()) != 0 && !PyBool_Check(value.ptr())) {
    const Py_ssize_t number = PyNumber_AsSsize_t(value.ptr(), nullptr);  // Huge ones are clamped.
    if (PyErr_Occurred() == nullptr) return number;
    PyErr_Clear();
  }
  check.fail<TypeError>(name, "must be an integer, got " + type_name(value));
}

UnitAxes read_axes(const Checker& check, py::handle value) {
  if (value.is_none()) return {};
  if (PyUnicode_Check(value.ptr())) {
    read_choice(check, value, {"axis"}, std::array{"rest"});
    return {UnitAxes::Kind::rest};
  }
  UnitAxes axes{UnitAxes::Kind::listed};
  const bool many = PyTuple_Check(value.ptr()) || PyList_Check(value.ptr());
  for (const py::handle axis : many ? py::tuple(py::reinterpret_borrow<py::object>(value))
                                    : py::tuple(py::make_tuple(value))) {
    axes.axes.push_back(
        std::clamp<std::int64_t>(read_integer(check, axis, {"axis"}), INT_MIN, INT_MAX));
  }
  return axes;
}

bool read_flag(const Checker& check, py::handle value, Name name) {
  if (PyLong_Check(value.ptr()) || type_name(value).starts_with("numpy.bool")) {
    return PyObject_IsTrue(value.ptr()) == 1;
  }
  check.fail<TypeError>(name, "must be True or False, got " + type_name(value));
}

}  // namespace optimcore::bindings
