#include "bindings/python/rereader.h"

#include <utility>

namespace optimcore::bindings {
namespace {

/// Of a view that may move, only the alignment matters: it decides which loops it takes.
std::uintptr_t place_of(const void* data, Use use) {
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  return use == Use::read ? address % 16 : address;
}

}  // namespace

void Rereader::begin() {
  same_ = std::exchange(complete_, false);
  next_ = next_number_ = 0;
}

void Rereader::note(std::int64_t number) {
  same_ = same_ && next_number_ < numbers_.size() && numbers_[next_number_] == number;
  if (next_number_ == numbers_.size()) numbers_.emplace_back();
  numbers_[next_number_++] = number;
}

bool Rereader::recognise(Call& call, py::handle array, Use use, Tensor& out) {
  if (!same_ || next_ == seen_.size()) return false;
  const Sighting& last = seen_[next_];
  if (last.type != Py_TYPE(array.ptr()) || last.view != &out || last.use != use ||
      last.first_number != next_number_)
    return false;
  DLTensor now{};
  if (last.kind->exchange->dltensor_from_py_object_no_sync(array.ptr(), &now) != 0) {
    PyErr_Clear();  // Reading it anew says what is wrong.
    return false;
  }
  // Field by field: a load that spans two fields which were just stored stalls the processor.
  void* data = static_cast<char*>(now.data) + now.byte_offset;
  if (place_of(data, use) != last.place || now.ndim != last.rank ||
      now.device.device_type != last.device.device_type || now.dtype.code != last.dtype.code ||
      now.device.device_id != last.device.device_id || now.dtype.bits != last.dtype.bits ||
      (now.ndim > 0 && now.strides == nullptr) || now.dtype.lanes != 1)
    return false;
  const std::int64_t* known = numbers_.data() + next_number_;
  for (int axis = 0; axis < now.ndim; ++axis, known += 2) {
    if (known[0] != now.shape[axis] || known[1] != now.strides[axis]) return false;
  }
  if (use != Use::measure && is_negated(array, *last.kind)) return false;
  if (use == Use::read && data != out.data) {
    if (may_be_an_offset(data)) return false;
    out.data = data;
  }
  call.take_as_read(array, *last.kind, use, out);
  ++next_;
  next_number_ = known - numbers_.data();
  return true;
}

void Rereader::read_anew(Call& call, py::handle array, Use use, Name name, Tensor& out) {
  same_ = false;
  call.read(array, use, name, out);
  if (next_ == seen_.size()) seen_.emplace_back();
  Sighting& sighting = seen_[next_++] = {};
  const ArrayKind& kind = kind_of(array);
  if (!kind.is_torch || kind.exchange == nullptr) return;
  const DLTensor header = dlpack_header(out);
  sighting = {
      Py_TYPE(array.ptr()), &kind,       &out, place_of(out.data, use), next_number_, header.device,
      header.dtype,         header.ndim, use};
  for (std::size_t axis = 0; axis < out.shape.size(); ++axis) {
    note(out.shape[axis]);
    note(out.strides[axis] / size_of(out.dtype));
  }
}

}  // namespace optimcore::bindings
