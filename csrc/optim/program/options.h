// What the engine's shared stages know of a rule written in Python. To them all such rules are one.
#pragma once

#include "optim/option_value.h"
#include "optim/program/instruction.h"
#include "optim/rules/rule.h"

namespace optimcore::detail::program {

struct Interpreted : RuleDefaults {
  struct Options {
    Scalar lr = 0.0;
    std::array<OptionValue, kMostOptions> values = {};
    bool maximize = false;
    /// JAX may have no float64, so there scalar states have the dtype of the arithmetic.
    bool has_narrow_scalars = false;
    Storage storage;
  };
  static constexpr bool kIsTraced = true;

  static constexpr auto moments(const Options& /*o*/) {
    return std::array<SlotSpec, kMostMoments>{};
  }
  static constexpr auto statistics(const Options& /*o*/) {
    return std::array<SlotSpec, kMostStatistics>{};
  }

  /// The program's scalar stages take their place.
  template <class T>
  struct Coefficients {};
  template <class T>
  static OPTIMCORE_DEVICE_INLINE void prepare(Coefficients<T>& /*c*/, const Options& /*o*/,
                                              double /*lr*/, std::int64_t /*t*/,
                                              double* const* /*statistics*/) {}
};

static_assert(OptionValue::kMostNumbers == kMostNumbersInOption);

}  // namespace optimcore::detail::program
