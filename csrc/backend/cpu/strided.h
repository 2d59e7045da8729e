// Moving elements between a view of any layout and a packed buffer.
#pragma once

#include <cstdint>

namespace optimcore::detail::cpu {

struct Strided {
  char* data;
  const std::int64_t* strides;  ///< As `strides_of` gives it.
  int element_size;
};

/// The offsets of `count` elements along `strides`, modulo 2^32.
void list_offsets(std::uint32_t* offsets, const std::int64_t* strides, std::int64_t first,
                  int count);

void gather(void* packed, Strided view, std::int64_t first, int count);
void scatter(const void* packed, Strided view, std::int64_t first, int count);

}  // namespace optimcore::detail::cpu
