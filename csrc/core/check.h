// Checking arguments, and saying what is wrong with them.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "backend/scalars.h"
#include "optimcore/context.h"
#include "optimcore/errors.h"

namespace optimcore::detail {

/// An argument, an entry of a list argument, or a part of that entry. Spelled out only on error.
struct Name {
  static constexpr std::size_t kWhole = ~std::size_t{0};

  const char* argument;
  std::size_t index = kWhole;
  const char* part = nullptr;
};

std::string to_text(DType dtype);
std::string to_text(Device device);
std::string to_text(const Dims& shape);
std::string to_text(double number);

/// The inverse of `to_text`.
std::optional<DType> dtype_named(std::string_view name);

constexpr bool is_floating(DType dtype) { return dtype <= DType::bfloat16; }

/// What data of this dtype is computed and accumulated in.
constexpr DType compute_dtype(DType dtype) {
  return dtype == DType::float64 ? DType::float64 : DType::float32;
}

/// The checks of one call. All its tensors must be on the device of the first that it sees.
class Checker {
 public:
  Checker(const char* operation, const Context& context)
      : operation_(operation), context_(context) {}

  const char* operation() const { return operation_; }
  Device device() const { return device_.value_or(Device::cpu()); }
  std::string spell(Name name) const;

  template <class Error = ValueError>
  [[noreturn]] void fail(Name name, const std::string& problem) const {
    throw Error(std::string(operation_) + ": " + spell(name) + " " + problem);
  }
  [[noreturn]] void fail_floating(Name name, const std::string& dtype) const;

  /// A well-formed view, on the call's device.
  void valid(Name name, const Tensor& tensor);
  /// A valid tensor of a floating dtype.
  void floating(Name name, const Tensor& tensor);
  void shape(Name name, const Tensor& tensor, const Dims& expected) const;
  void dtype(Name name, const Tensor& tensor, DType expected) const;
  /// A valid tensor of exactly this shape and dtype.
  void like(Name name, const Tensor& tensor, const Dims& shape, DType dtype);
  void length(const char* list, std::size_t given, std::size_t expected) const;
  void no_reduce_hook() const;
  /// A floating tensor of `like`'s shape, whose dtype is `like`'s or is computed in the same one.
  void partner(Name name, const Tensor& tensor, const Tensor& like);
  /// A float32 or float64 place for results.
  Output output(Name name, const Tensor& tensor, const Dims& shape);

  void number(Name name, double value, Range range) const;
  /// A number on the host comes back read and checked. One on the GPU must be on the call's.
  Scalar scalar(Name name, const Scalar& scalar, Range range);

 private:
  void same_device(Name name, Device device);

  const char* operation_;
  const Context& context_;
  std::optional<Device> device_;
  Name first_{};
};

}  // namespace optimcore::detail
