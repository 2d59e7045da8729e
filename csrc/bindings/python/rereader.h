// Reading the same arrays at every step, for less than it costs to read them anew.
#pragma once

#include <vector>

#include "bindings/python/call.h"
#include "core/workspace.h"

namespace optimcore::bindings {

/// Every array is still asked where its memory is. For as long as a step's answers are those of the
/// step before, in order, the views from that step are left as they are.
class Rereader {
 public:
  /// Starts a step.
  void begin();
  /// Must be called when anything but `read` changes a view.
  void forget() { complete_ = false; }

  /// As `Call::read`. An array whose `use` is `read` may move without counting as a change.
  void read(Call& call, py::handle array, Use use, Name name, Tensor& out) {
    if (!recognise(call, array, use, out)) read_anew(call, array, use, name, out);
  }
  /// Notes anything else that the list of parameters depends on.
  void note(std::int64_t number);

  /// Returns `step()`. If nothing has changed, the plan in `workspace` need not look again.
  template <class Step>
  py::tuple finish(Workspace& workspace, Step step) {
    workspace.contents().step.known_unchanged =
        same_ && next_ == seen_.size() && next_number_ == numbers_.size();
    seen_.resize(next_);
    numbers_.resize(next_number_);
    py::tuple answer = step();
    complete_ = true;
    return answer;
  }

 private:
  struct Sighting {
    const PyTypeObject* type;  ///< Null for an array that must always be read anew.
    const ArrayKind* kind;
    const Tensor* view;
    std::uintptr_t place;
    std::size_t first_number;
    DLDevice device;
    DLDataType dtype;
    int rank;
    Use use;
  };

  bool recognise(Call& call, py::handle array, Use use, Tensor& out);
  void read_anew(Call& call, py::handle array, Use use, Name name, Tensor& out);

  std::vector<Sighting> seen_;
  std::vector<std::int64_t> numbers_;  ///< Notes, and each axis's length and stride.
  std::size_t next_ = 0, next_number_ = 0;
  bool same_ = false;
  bool complete_ = false;  ///< Whether that step ran to its end.
};

}  // namespace optimcore::bindings
