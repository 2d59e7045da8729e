// One call from Python: the arrays it borrows, the library that it answers in, and its stream.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "bindings/python/arrays.h"
#include "bindings/python/tree.h"

namespace optimcore::bindings {

enum class Use : std::uint8_t {
  read,
  measure,  ///< Only magnitudes matter.
  write,
  rescale,  ///< Written by something that treats both signs alike.
};

/// A new array, and the view to fill it through.
struct Result {
  py::object array;
  Tensor tensor;
};

/// The first array read decides the device, the stream and the library of the results.
class Call {
 public:
  /// Gives the paths by which errors name list entries.
  using Paths = std::function<std::string(std::size_t)>;

  explicit Call(const char* operation, Paths paths = {}, Workspace* workspace = nullptr);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  Checker& check() { return check_; }
  Device device() const { return device_; }

  /// The view is valid while the call lives and the caller holds `array`.
  void read(py::handle array, Use use, Name name, Tensor& out);
  /// The same for an array whose `view`, from an earlier `read`, is known still to hold.
  void take_as_read(py::handle array, const ArrayKind& kind, Use use, const Tensor& view) {
    if (use == Use::write) note_write(array, kind);
    note_library(kind, view);
  }
  /// Has `run` tell torch that the array has changed.
  void note_write(py::handle array, const ArrayKind& kind) {
    if (!kind.is_torch) return;
    written_torch_.push_back(array);
    torch_ = &kind;
  }
  /// Has `array`'s library lead, on `device`, in a call that has read nothing yet.
  void adopt(py::handle array, Device device) {
    libraries_.push_back(&resolve(array, Use::measure, {"params"}));
    device_ = device;
  }
  py::handle hold(py::handle object) {
    return held_.emplace_back(py::reinterpret_borrow<py::object>(object));
  }
  py::handle hold(py::object&& object) { return held_.emplace_back(std::move(object)); }
  /// Makes room for the arrays of this many parameters.
  void expect(std::size_t params) {
    held_.reserve(6 * params);
    written_torch_.reserve(params);
  }
  /// For a call that only checks that it could write.
  void forget_writes() { torch_ = nullptr; }
  /// Refuses to go on if part of a tensor that was read is on another rank.
  void require_whole(const char* advice) const;

  /// Unless `function` is None, it becomes the reduce hook. It is given the totals, by tensor, as
  /// a DLPack producer that is valid until it returns, and whether they combine by maximum.
  void reduce_with(py::handle function);
  Buffer buffer_of(const Totals& totals) const;

  /// Uninitialised, with the shape, dtype and strides of `layout`.
  Result empty(Tensor layout);
  Result empty(DType dtype, const Dims& shape = {});
  /// Zeros in pinned host memory: a torch tensor if torch leads, and otherwise a numpy array.
  Result pinned(const Tensor& layout) const;

  /// Calls `work` without the GIL, in order with the other work on the arrays.
  void run(const std::function<void(const Context&)>& work);
  /// A result that `run` has filled, as its library's own kind of array.
  py::object deliver(const Result& result) const;
  /// With None for each that was never made.
  py::tuple deliver_all(std::span<const Result> results) const;

 private:
  const ArrayKind& resolve(py::handle& array, Use use, Name name);
  void note_library(const ArrayKind& kind, const Tensor& view) {
    if (libraries_.empty() || !libraries_[0]->library.is(kind.library))
      add_library(kind, view.device);
  }
  void add_library(const ArrayKind& kind, Device device);
  std::shared_ptr<void> scratch(std::size_t bytes);
  void multiply(const MatrixProduct& product) const;
  void* stream_of(const ArrayKind& kind) const;

  Context context_;
  Checker check_;
  Paths paths_;
  Device device_;
  std::vector<const ArrayKind*> libraries_;  ///< One kind for each. The first leads.
  std::vector<py::object> held_;
  std::vector<py::handle> written_torch_;
  const ArrayKind* torch_ = nullptr;
  std::optional<Name> shard_;
};

py::tuple to_tuple(const Dims& dims);
py::tuple strides_in_elements(const Tensor& tensor);

inline Call::Paths paths_in(const Tree* tree) {
  return [tree](std::size_t leaf) { return tree->path(leaf); };
}

}  // namespace optimcore::bindings
