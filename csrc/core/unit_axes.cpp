#include "core/unit_axes.h"

namespace optimcore::detail {

ReducedAxes::ReducedAxes(const Checker& check, Name name, const Tensor& tensor,
                         const UnitAxes& axes)
    : rank_(static_cast<int>(tensor.shape.size())), end_(rank_) {
  if (axes.kind == UnitAxes::Kind::rest) {
    begin_ = rank_ > 1 ? 1 : 0;
  } else if (axes.kind == UnitAxes::Kind::listed) {
    listed_ = &axes.axes;
    for (auto axis = listed_->begin(); axis != listed_->end(); ++axis) {
      if (*axis < -rank_ || *axis >= rank_) {
        check.fail(name, "has no axis " + std::to_string(*axis) + ": its shape is " +
                             to_text(tensor.shape));
      }
      if (std::any_of(listed_->begin(), axis,
                      [&](int other) { return (other - *axis) % rank_ == 0; })) {
        check.fail({"axis"}, "must not name axis " + std::to_string(*axis) + " of " +
                                 check.spell(name) + " twice");
      }
    }
  } else if (std::ranges::count_if(tensor.shape, [](std::int64_t length) { return length > 1; }) >
             1) {
    if (rank_ > 5)
      check.fail(name, "has rank " + std::to_string(rank_) + ", so axis must be given");
    end_ = rank_ <= 3 ? 1 : rank_ - 1;
  }
}

bool ReducedAxes::operator()(int axis) const {
  if (listed_ == nullptr) return axis >= begin_ && axis < end_;
  return std::ranges::any_of(*listed_,
                             [&](int named) { return named == axis || named + rank_ == axis; });
}

}  // namespace optimcore::detail
