// A list for hyperparameters, which must be trivially copyable to reach a GPU.
#pragma once

#include <array>
#include <cstddef>
#include <initializer_list>

#include "optimcore/errors.h"

namespace optimcore {

template <class T>
class ShortList {
 public:
  static constexpr std::size_t kCapacity = 16;

  constexpr ShortList() = default;
  constexpr ShortList(std::initializer_list<T> values) {
    for (const T& value : values) push_back(value);
  }

  /// Throws ValueError if the list is full.
  constexpr void push_back(const T& value) {
    if (size_ == kCapacity) throw ValueError("a ShortList holds at most 16 values");
    values_[size_++] = value;
  }

  constexpr std::size_t size() const { return size_; }
  constexpr bool empty() const { return size_ == 0; }
  constexpr const T* begin() const { return values_.data(); }
  constexpr const T* end() const { return values_.data() + size_; }
  bool operator==(const ShortList&) const = default;

 private:
  std::array<T, kCapacity> values_{};
  std::size_t size_ = 0;
};

}  // namespace optimcore
