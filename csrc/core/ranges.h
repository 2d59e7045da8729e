// The values that a number may take.
#pragma once

#include <limits>

namespace optimcore::detail {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
inline constexpr double kLargest = std::numeric_limits<double>::max();

/// A closed interval, and how to say so after "must be".
struct Range {
  double low;
  double high;
  const char* text;
  bool optional = false;
};

inline constexpr Range kFinite{-kLargest, kLargest, "finite"};
inline constexpr Range kNonNegative{0, kLargest, "finite and at least 0"};
inline constexpr Range kPositive{std::numeric_limits<double>::min(), kLargest,
                                 "finite and above 0"};
inline constexpr Range kLimit{0, kInfinity, "at least 0"};
/// Many trainers write "no clipping" as 0, which here would turn every gradient into zeros.
inline constexpr Range kMaxGradNorm{kPositive.low, kInfinity,
                                    "above 0, or None (std::nullopt in C++) for no clipping"};
/// Python spells infinity as None.
inline constexpr Range kCap{kPositive.low, kInfinity, "above 0", true};
inline constexpr Range kFraction{0, 1, "between 0 and 1"};
inline constexpr Range kBelowOne{0, 1 - 0x1p-53, "at least 0 and below 1"};

}  // namespace optimcore::detail
