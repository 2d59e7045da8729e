// Releasing and taking the GIL in a thread that the interpreter may outlive.
//
// Python before 3.14 ends a daemon thread that asks for the GIL during exit by unwinding its stack.
// That aborts in a destructor, and elsewhere frees Python objects without the GIL. Such a thread
// sleeps here until the process ends, as it does in later Pythons.
#pragma once

#include <Python.h>
#include <unistd.h>

namespace optimcore::bindings {

template <class Take>
auto take_gil_or_sleep(Take take) noexcept {
  try {
    return take();
  } catch (...) {
    for (;;) pause();
  }
}

class WithoutGil {
 public:
  WithoutGil() = default;
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil() {
    take_gil_or_sleep([this] { PyEval_RestoreThread(thread_); });
  }

 private:
  PyThreadState* thread_ = PyEval_SaveThread();
};

class WithGil {
 public:
  WithGil() {
    // Late in the exit there is no interpreter left to ask.
    while (Py_IsInitialized() == 0 && PyGILState_GetThisThreadState() == nullptr) pause();
    before_ = take_gil_or_sleep(PyGILState_Ensure);
  }
  WithGil(const WithGil&) = delete;
  WithGil& operator=(const WithGil&) = delete;
  ~WithGil() { PyGILState_Release(before_); }

 private:
  PyGILState_STATE before_;
};

}  // namespace optimcore::bindings
