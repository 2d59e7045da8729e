// The state of a Python optimizer: a few large blocks, from the parameters' own library.
#pragma once

#include <span>
#include <vector>

#include "bindings/python/call.h"
#include "optim/state.h"

namespace optimcore::bindings {

class State {
 public:
  using Entry = detail::StateEntry;

  /// Gives zeroed state to `params`, which are the optimizer's from position `first` on.
  void extend(Call& call, std::span<Parameter> params, std::span<const StateSpec> specs,
              std::size_t first);
  /// Zeroes it, and starts the averages again from the weights of `params`.
  void clear(Call& call, std::span<const Parameter> params) const;
  /// For each parameter, an array that shares its average's memory, or None.
  Leaves averages(const Call& call) const;

  const std::vector<Entry>& entries() const { return entries_; }
  std::int64_t* step_count() const { return static_cast<std::int64_t*>(entries_[0].tensor.data); }

  /// An uninitialised numpy array for each entry, in its layout.
  py::list blank_copies() const;
  /// Copies between the entries and such arrays, and waits for that to finish.
  void transfer(Call& call, const py::list& copies, bool to_host) const;

 private:
  std::vector<py::object> owners_;
  std::vector<Tensor> blocks_;
  std::vector<Result> averages_;  ///< Arrays of their own, as users see them.
  std::vector<Entry> entries_;
};

}  // namespace optimcore::bindings
