#include "backend/cpu/strided.h"

#include <algorithm>
#include <cstring>

#include "backend/multi_tensor.h"

namespace optimcore::detail::cpu {
namespace {

/// Calls `move(address in the view, offset in the buffer, bytes)` until all elements have moved.
template <std::size_t kSize, class Move>
void visit_sized(Strided view, std::int64_t first, int count, Move move) {
  if (view.strides == nullptr) return move(view.data + first * kSize, 0, count * kSize);
  const std::int64_t length = view.strides[1];
  const std::int64_t stride = view.strides[2];
  for (std::int64_t done = 0; done < count;) {
    const std::int64_t run = std::min(count - done, length - (first + done) % length);
    char* start = view.data + offset_in(view.strides, first + done);
    for (std::int64_t i = 0; i < run; ++i) move(start + i * stride, (done + i) * kSize, kSize);
    done += run;
  }
}

template <class Move>
void visit(Strided view, std::int64_t first, int count, Move move) {
  if (view.element_size == 1) return visit_sized<1>(view, first, count, move);
  if (view.element_size == 2) return visit_sized<2>(view, first, count, move);
  if (view.element_size == 4) return visit_sized<4>(view, first, count, move);
  visit_sized<8>(view, first, count, move);
}

}  // namespace

void list_offsets(std::uint32_t* offsets, const std::int64_t* strides, std::int64_t first,
                  int count) {
  for (std::int64_t done = 0; done < count;) {
    const std::int64_t run = std::min(count - done, strides[1] - (first + done) % strides[1]);
    const std::int64_t start = offset_in(strides, first + done);
    for (std::int64_t i = 0; i < run; ++i) offsets[done++] = start + i * strides[2];
  }
}

void gather(void* packed, Strided view, std::int64_t first, int count) {
  visit(view, first, count, [packed](const char* address, std::size_t offset, std::size_t bytes) {
    std::memcpy(static_cast<char*>(packed) + offset, address, bytes);
  });
}

void scatter(const void* packed, Strided view, std::int64_t first, int count) {
  visit(view, first, count, [packed](char* address, std::size_t offset, std::size_t bytes) {
    std::memcpy(address, static_cast<const char*>(packed) + offset, bytes);
  });
}

}  // namespace optimcore::detail::cpu
