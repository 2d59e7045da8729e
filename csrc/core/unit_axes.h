// Which axes the units of a tensor span.
#pragma once

#include "core/check.h"
#include "optimcore/norms.h"

namespace optimcore::detail {

/// Whether each axis of one tensor lies within its units.
class ReducedAxes {
 public:
  ReducedAxes(const Checker& check, Name name, const Tensor& tensor, const UnitAxes& axes);
  bool operator()(int axis) const;

 private:
  const std::vector<int>* listed_ = nullptr;
  int rank_;
  int begin_ = 0;
  int end_;
};

}  // namespace optimcore::detail
