// Memory on the device that the C++ tests run on.
#pragma once

#include <doctest/doctest.h>

#include <cmath>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "optimcore/optimcore.h"

namespace test {

namespace oc = optimcore;

oc::Device device();
std::shared_ptr<void> allocate(std::size_t bytes);
/// Between the host and `device()`, after all earlier work.
void copy(void* to, const void* from, std::size_t bytes);

template <class T>
class Array {
 public:
  Array(const std::vector<T>& values) : size_(values.size()), memory_(allocate(size_ * sizeof(T))) {
    copy(data(), values.data(), size_ * sizeof(T));
  }
  Array(std::initializer_list<T> values) : Array(std::vector<T>(values)) {}

  T* data() const { return static_cast<T*>(memory_.get()); }
  oc::Tensor view() const { return view({static_cast<std::int64_t>(size_)}); }
  oc::Tensor view(const oc::Dims& shape) const {
    const auto dtype = sizeof(T) == 8 ? oc::DType::float64 : oc::DType::float32;
    return oc::view(data(), dtype, shape, device());
  }
  std::vector<T> values() const {
    std::vector<T> out(size_);
    copy(out.data(), data(), size_ * sizeof(T));
    return out;
  }

 private:
  std::size_t size_;
  std::shared_ptr<void> memory_;
};

template <class T>
bool near(const Array<T>& actual, const std::vector<double>& expected) {
  const std::vector<T> values = actual.values();
  return std::ranges::equal(
      values, expected, [](double a, double b) { return std::abs(a - b) <= 1e-5 * std::abs(b); });
}

template <class Error, class Run>
bool throws(const std::string& text, Run run) {
  try {
    run();
  } catch (const Error& error) {
    return std::string(error.what()).find(text) != std::string::npos;
  }
  return false;
}

/// A float32 weight with its gradient and zeroed state.
struct Weight {
  Array<float> value, grad, first, second;
  Array<std::int64_t> count{0};

  Weight(const std::vector<float>& values, const std::vector<float>& grads)
      : value(values),
        grad(grads),
        first(std::vector<float>(values.size())),
        second(first.values()) {}

  oc::Parameter parameter(std::size_t group = 0) const {
    return {value.view(), grad.view(), {first.view(), second.view()}, {}, count.data(), group};
  }
};

/// A context with plain loops for the CPU's matrix products.
oc::Context with_products();

/// A context whose reduce hook adds what another rank would contribute.
oc::Context with_other_rank(const std::vector<double>& totals);

}  // namespace test
