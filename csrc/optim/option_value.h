// The value of one option of a rule that is written in Python.
#pragma once

#include <array>
#include <cstdint>

namespace optimcore::detail {

/// A number or a short tuple of them, which a program reads as it runs, or else a *static* value,
/// for which the rule is traced anew.
struct OptionValue {
  static constexpr int kMostNumbers = 4;

  std::array<double, kMostNumbers> numbers;
  /// 0 for a number, a tuple's length, or above those what the front end calls a static value.
  std::int64_t kind;

  constexpr std::int64_t count() const { return kind == 0 ? 1 : kind <= kMostNumbers ? kind : 0; }
};

}  // namespace optimcore::detail
