#include "bindings/rereader.h"

#include <bit>
#include <utility>

namespace optimcore::bindings {
namespace {

/// The words for one array. A length and a stride for each axis follow.
enum Word : std::uint8_t { kView, kKind, kUse, kAddress, kTypeAndRank, kDevice, kAxes };

std::uint64_t word_of(const void* address) { return reinterpret_cast<std::uintptr_t>(address); }

std::array<std::uint64_t, kAxes> describe(const Tensor& view, const ArrayKind& kind, Use use,
                                          const DLTensor& exported) {
  const std::uint64_t address = word_of(exported.data) + exported.byte_offset;
  return {word_of(&view),
          word_of(&kind),
          static_cast<std::uint64_t>(use),
          use == Use::read ? address % 16 : address,  // Alignment decides which loops it takes.
          std::uint64_t{std::bit_cast<std::uint32_t>(exported.dtype)} << 32 | exported.ndim,
          std::bit_cast<std::uint64_t>(exported.device)};
}

bool can_be_recognised(const ArrayKind& kind) { return kind.is_torch && kind.exchange != nullptr; }

}  // namespace

void Rereader::begin() {
  same_ = std::exchange(complete_, false);
  next_ = 0;
}

void Rereader::note(std::uint64_t word) {
  same_ = same_ && next_ < words_.size() && words_[next_] == word;
  put(word);
}

void Rereader::put(std::uint64_t word) {
  if (next_ == words_.size()) words_.emplace_back();
  words_[next_++] = word;
}

bool Rereader::recognise(Call& call, py::handle array, Use use, Tensor& out) {
  if (!same_ || next_ + kAxes > words_.size()) return false;
  const ArrayKind& kind = kind_of(array);
  if (!can_be_recognised(kind)) return false;
  DLTensor exported{};
  if (kind.exchange->dltensor_from_py_object_no_sync(array.ptr(), &exported) != 0) {
    PyErr_Clear();  // Reading it anew says what is wrong.
    return false;
  }
  const std::uint64_t* known = words_.data() + next_;
  std::uint64_t difference = 0;
  for (const std::uint64_t word : describe(out, kind, use, exported)) difference |= word ^ *known++;
  if (difference != 0 || (exported.ndim > 0 && exported.strides == nullptr)) return false;
  for (int axis = 0; axis < exported.ndim; ++axis, known += 2)
    difference |= (known[0] ^ exported.shape[axis]) | (known[1] ^ exported.strides[axis]);
  if (difference != 0 || (use != Use::measure && is_negated(array, kind))) return false;

  if (use == Use::read) {
    void* data = static_cast<char*>(exported.data) + exported.byte_offset;
    if (data != out.data && may_be_an_offset(data)) return false;
    out.data = data;
  }
  call.take_as_read(array, kind, use, out);
  next_ = known - words_.data();
  return true;
}

void Rereader::read_anew(Call& call, py::handle array, Use use, Name name, Tensor& out) {
  same_ = false;
  call.read(array, use, name, out);
  const ArrayKind& kind = kind_of(array);
  if (!can_be_recognised(kind)) return put(0);
  for (const std::uint64_t word : describe(out, kind, use, dlpack_header(out))) put(word);
  for (std::size_t axis = 0; axis < out.shape.size(); ++axis) {
    put(out.shape[axis]);
    put(out.strides[axis] >> std::countr_zero<unsigned>(size_of(out.dtype)));
  }
}

}  // namespace optimcore::bindings
