#include "core/aliasing.h"

#include <algorithm>
#include <numeric>

#include "core/layout.h"

namespace optimcore::detail {
namespace {

/// Whether `step * x`, summed over terms with `0 <= x <= most`, can make a given total.
class Reach {
 public:
  void add(std::int64_t step, std::int64_t most) {
    if (step == 0 || most <= 0) return;
    const auto same = std::ranges::find(terms_, step, &Term::step);
    if (same != terms_.end()) {
      same->most += most;
    } else {
      terms_.push_back({step, most, 0, 0});
    }
  }

  /// The problem is hard in general, so a search that runs too long answers yes.
  bool makes(std::int64_t total) {
    std::ranges::sort(terms_, {}, &Term::step);
    std::int64_t sum = 0;
    std::int64_t divisor = 0;
    for (Term& term : terms_) {
      term.below = sum;
      sum += term.step * term.most;
      term.divisor = divisor = std::gcd(divisor, term.step);
    }
    return total >= 0 && search(terms_.size(), total);
  }

 private:
  struct Term {
    std::int64_t step, most;
    std::int64_t below;    ///< The most that the smaller terms make.
    std::int64_t divisor;  ///< Of whatever this and the smaller terms make.
  };

  bool search(std::size_t count, std::int64_t total) {
    if (count == 0) return total == 0;
    const Term& term = terms_[count - 1];
    if (total % term.divisor != 0) return false;
    for (std::int64_t x = std::min(term.most, total / term.step);
         x >= 0 && total - x * term.step <= term.below; --x) {
      if (--budget_ < 0 || search(count - 1, total - x * term.step)) return true;
    }
    return false;
  }

  std::vector<Term> terms_;
  std::int64_t budget_ = 10'000'000;
};

/// Adds the offsets of a tensor's bytes from its lowest one.
void add_bytes(Reach& reach, const Tensor& tensor) {
  reach.add(1, size_of(tensor.dtype) - 1);
  for (std::size_t axis = 0; axis < tensor.shape.size(); ++axis) {
    reach.add(std::abs(tensor.strides[axis]), tensor.shape[axis] - 1);
  }
}

bool overlaps_itself(const Tensor& tensor) {
  const AxisOrder order(tensor);
  const std::int64_t element = size_of(tensor.dtype);
  std::int64_t inner = element;  // The extent of the axes seen so far.
  for (int k = 0; k < order.size(); ++k) {
    const std::int64_t step = std::abs(tensor.strides[order[k]]);
    const std::int64_t length = tensor.shape[order[k]];
    if (step < inner) {
      // Can moving along this axis be undone by the inner ones?
      Reach reach;
      reach.add(step, length - 2);
      reach.add(1, 2 * (element - 1));
      for (int j = 0; j < k; ++j) {
        reach.add(std::abs(tensor.strides[order[j]]), 2 * (tensor.shape[order[j]] - 1));
      }
      if (reach.makes(inner - 1 - step)) return true;
    }
    inner += step * (length - 1);
  }
  return false;
}

}  // namespace

bool same_view(const Tensor& a, const Tensor& b) {
  if (a.data != b.data || a.dtype != b.dtype || !(a.shape == b.shape)) return false;
  for (std::size_t axis = 0; axis < a.shape.size(); ++axis) {
    if (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return true;
}

Interval interval_of(const Tensor& layout, const void* data) {
  const auto first = reinterpret_cast<std::uintptr_t>(data);
  Interval span{first, first + size_of(layout.dtype)};
  const std::int64_t* stride = layout.strides.begin();
  for (const std::int64_t length : layout.shape) {
    if (length == 0) return {};
    const std::uintptr_t reach = static_cast<std::uintptr_t>(*stride) * (length - 1);
    (*stride++ < 0 ? span.begin : span.end) += reach;
  }
  return span;
}

IntervalSet::IntervalSet(std::vector<Interval> spans) {
  std::ranges::stable_sort(spans, {}, &Interval::begin);
  for (const Interval span : spans) {
    if (intervals_.empty() || span.begin > intervals_.back().end) intervals_.push_back(span);
    intervals_.back().end = std::max(intervals_.back().end, span.end);
  }
}

void IntervalSet::add(std::span<const Tensor> tensors) {
  std::vector<Interval> spans;
  spans.reserve(tensors.size());
  for (const Tensor& tensor : tensors) spans.push_back(interval_of(tensor));
  // In order, so that a first or a fresh batch goes on at the end.
  const IntervalSet sorted(std::move(spans));
  for (Interval span : sorted.intervals_) {
    const auto first = std::ranges::lower_bound(intervals_, span.begin, {}, &Interval::end);
    const auto last = std::ranges::upper_bound(intervals_, span.end, {}, &Interval::begin);
    if (first < last) span = {std::min(span.begin, first->begin), std::max(span.end, last[-1].end)};
    intervals_.insert(intervals_.erase(first, last), span);
  }
}

bool IntervalSet::touches(Interval span) const {
  const auto after = std::ranges::upper_bound(intervals_, span.begin, {}, &Interval::end);
  return after != intervals_.end() && after->touches(span);
}

void AliasCheck::write(Name name, const Tensor& tensor, const Tensor* layout) {
  const Interval span = interval_of(tensor);
  const bool empty = span.begin == span.end;
  if (!empty && !is_row_major(tensor) && overlaps_itself(tensor)) {
    check_.fail(name, "cannot be written to: it is broadcast, or its elements overlap");
  }
  if (!tensor.writable) check_.fail(name, "cannot be written to: it is read-only");
  if (!empty) writes_.push_back({span, layout != nullptr ? layout : &tensor, name});
}

void AliasCheck::write(Name name, void* data, std::size_t bytes) {
  const auto begin = reinterpret_cast<std::uintptr_t>(data);
  if (data != nullptr) writes_.push_back({{begin, begin + bytes}, nullptr, name});
}

void AliasCheck::read(Name name, const Tensor& tensor, const Tensor* layout) {
  const Interval span = interval_of(tensor);
  if (span.begin != span.end) reads_.push_back({span, layout != nullptr ? layout : &tensor, name});
}

void AliasCheck::check_pair(const Extent& a, const Extent& b) const {
  if (!a.touches(b)) return;
  // Count up from a's lowest byte and down from b's highest: do the two ever meet?
  Reach reach;
  for (const Extent* extent : {&a, &b}) {
    if (extent->tensor != nullptr) {
      add_bytes(reach, *extent->tensor);
    } else {
      reach.add(1, static_cast<std::int64_t>(extent->end - extent->begin - 1));
    }
  }
  if (!reach.makes(static_cast<std::int64_t>(b.end - 1 - a.begin))) return;
  check_.fail(a.name, "must not share memory with " + check_.spell(b.name));
}

void AliasCheck::check_disjoint() {
  struct Key {
    std::uintptr_t begin;
    std::uintptr_t reach;  ///< The furthest end of this and all earlier targets.
    const Extent* extent;
  };
  std::vector<Key> keys;
  keys.reserve(writes_.size());
  for (const Extent& extent : writes_) keys.push_back({extent.begin, extent.end, &extent});
  // State is usually listed in address order, and a merge sort makes light work of such runs.
  std::ranges::stable_sort(keys, {}, &Key::begin);

  const auto check_before = [&](std::size_t count, const Extent& extent) {
    for (; count > 0 && keys[count - 1].reach > extent.begin; --count) {
      check_pair(extent, *keys[count - 1].extent);
    }
  };
  for (std::size_t i = 1; i < keys.size(); ++i) {
    check_before(i, *keys[i].extent);
    keys[i].reach = std::max(keys[i].reach, keys[i - 1].reach);
  }
  for (const Extent& extent : reads_) {
    check_before(std::ranges::lower_bound(keys, extent.end, {}, &Key::begin) - keys.begin(),
                 extent);
  }
}

}  // namespace optimcore::detail
