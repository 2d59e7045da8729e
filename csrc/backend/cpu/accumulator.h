// Running reductions in double lanes.
#pragma once

#include "backend/cpu/lanes.h"
#include "backend/reducers.h"

namespace optimcore::detail::cpu::OPTIMCORE_ISA {

/// Calls `use` with the lanes as doubles, in order.
template <class Use>
OPTIMCORE_DEVICE_INLINE void as_doubles(Doubles x, Use use) {
  use(x);
}

template <class Use>
OPTIMCORE_DEVICE_INLINE void as_doubles(Floats x, Use use) {
  use(widen<0>(x));
  use(widen<1>(x));
}

/// Reduces all that it is given to one number.
template <class Reducer, int kTurns = 4>
class Accumulator {
 public:
  /// Two or four totals take turns, so that an addition need not wait for the one before.
  template <class V, class Transform = Unchanged>
  OPTIMCORE_DEVICE_INLINE void add(V x, Transform transform = {}) {
    as_doubles(x, [&](Doubles part) {
      const Doubles next = Reducer::absorb(a_, transform(part));
      a_ = b_;
      b_ = kTurns == 2 ? next : c_;
      if (kTurns == 2) return;
      c_ = d_;
      d_ = next;
    });
  }

  OPTIMCORE_DEVICE_INLINE double total() const {
    const Doubles all = Reducer::combine(Reducer::combine(a_, b_), Reducer::combine(c_, d_));
    double result = all.v[0];
    for (int lane = 1; lane < Doubles::kCount; ++lane) {
      result = Reducer::combine(result, all.v[lane]);
    }
    return result;
  }

 private:
  Doubles a_ = 0.0, b_ = 0.0, c_ = 0.0, d_ = 0.0;
};

/// A chunk's two sums of squares. They are in memory, and so take no registers when it is off.
struct Tally {
  std::array<Accumulator<SumSquares, 2>, 2>* sums;

  OPTIMCORE_DEVICE_INLINE bool is_on() const { return sums != nullptr; }
  template <class V>
  OPTIMCORE_DEVICE_INLINE void add(int k, V x) const {
    (*sums)[k].add(x);
  }
};

/// Takes each lane into a total of its own, in an array that it moves along.
template <class Reducer>
struct Lanewise {
  double* totals;

  template <class V>
  OPTIMCORE_DEVICE_INLINE void add(V x) {
    as_doubles(x, [&](Doubles part) {
      Reducer::absorb(Doubles::at(totals), part).save(totals);
      totals += Doubles::kCount;
    });
  }
};

/// The same for one register's totals, which it holds until they are saved.
template <class Reducer, class V>
class HeldLanewise {
 public:
  OPTIMCORE_DEVICE_INLINE explicit HeldLanewise(const double* totals)
      : low_(Doubles::at(totals)), high_(Doubles::at(totals + kLast)) {}

  OPTIMCORE_DEVICE_INLINE void add(V x) {
    as_doubles(x, [&](Doubles part) {
      const Doubles next = Reducer::absorb(low_, part);
      low_ = kLast > 0 ? high_ : next;
      high_ = next;
    });
  }
  OPTIMCORE_DEVICE_INLINE void save(double* totals) const {
    low_.save(totals);
    high_.save(totals + kLast);
  }

 private:
  static constexpr int kLast = V::kCount - Doubles::kCount;
  Doubles low_, high_;
};

}  // namespace optimcore::detail::cpu::OPTIMCORE_ISA
