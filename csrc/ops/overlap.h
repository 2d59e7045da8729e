// Proving that what a call writes shares no memory with anything else that it touches.
#pragma once

#include <cstdint>
#include <vector>

#include "ops/check.h"

namespace optimcore::detail {

/// Whether two views name the same elements in the same order.
bool same_view(const Tensor& a, const Tensor& b);

/// The memory that one call touches. The tensors must be valid, and outlive it.
class Footprint {
 public:
  Footprint(const Checker& check, std::size_t expected_writes) : check_(check) {
    writes_.reserve(expected_writes);
  }

  /// Refuses a target that is read-only or overlaps itself.
  void write(Name name, const Tensor& tensor);
  /// The same for one number.
  void write(Name name, void* data, std::size_t bytes);
  void read(Name name, const Tensor& tensor);

  /// Refuses a target that shares a byte with another, or with anything read.
  void check_disjoint();

 private:
  struct Extent {
    std::uintptr_t begin;
    std::uintptr_t end;
    const Tensor* tensor;  ///< Null for a run of bytes.
    Name name;
  };

  static Extent extent_of(Name name, const Tensor& tensor);
  void check_pair(const Extent& a, const Extent& b) const;

  const Checker& check_;
  std::vector<Extent> writes_;
  std::vector<Extent> reads_;
};

}  // namespace optimcore::detail
