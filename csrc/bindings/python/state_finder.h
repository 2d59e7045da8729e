// Looking parameters up in a torch optimizer's `state`.
#pragma once

#include <pybind11/pybind11.h>

namespace optimcore::bindings {

namespace py = pybind11;

/// Hashing a tensor runs Python code, so the dict is walked instead
/// for as long as its order is that of the parameters.
class StateFinder {
 public:
  explicit StateFinder(const py::dict& state) : state_(state) {}

  py::handle find(py::handle param) {
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    Py_ssize_t next = position_;
    if (PyDict_Next(state_.ptr(), &next, &key, &value) != 0 && key == param.ptr()) {
      position_ = next;
      return value;
    }
    return PyDict_GetItem(state_.ptr(), param.ptr());
  }

 private:
  const py::dict& state_;
  Py_ssize_t position_ = 0;
};

}  // namespace optimcore::bindings
