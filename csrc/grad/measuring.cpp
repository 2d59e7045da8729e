#include "grad/measuring.h"

namespace optimcore::detail {

Measurement::Measurement(const Checker& check, Executor& executor, const TensorList<kPair>& work,
                         double ord)
    : executor_(executor), ord_(ord) {
  check.number({"ord"}, ord, kCap);
  executor.plan_reduce<Measure<SumSquares>>(pass_, sums_, work);
  if (is_relative()) executor.reserve(peaks_, work.entries.size() + 1);
}

NormOrder Measurement::measure(bool together) {
  NormOrder order{ord_, {}};
  if (ord_ == 2) executor_.reduce(Measure<SumSquares>{}, pass_, sums_);
  if (ord_ == 1) executor_.reduce(Measure<SumAbs>{}, pass_, sums_);
  if (ord_ == kInfinity) executor_.reduce(Measure<MaxAbs>{}, pass_, sums_);
  if (!is_relative()) return order;

  executor_.reduce(Measure<MaxAbs>{}, pass_, {sums_.per_chunk, peaks_, sums_.arrivals});
  order.peaks = {peaks_, 1};
  if (together) {
    double* highest = peaks_ + pass_.entry_count;
    const Output out{reinterpret_cast<char*>(highest), 0, true};
    executor_.decide(ReportNorm<MaxAbs>{{}, {kInfinity, {}}, out, {}, nullptr}, peaks_,
                     pass_.entry_count);
    order.peaks = {highest, 0};
  }
  executor_.reduce(MeasurePowers{{}, order}, pass_, sums_);
  return order;
}

void Measurement::report(Output out, const Scalar& limit, double* factor) {
  const NormOrder order = measure(true);
  const auto decide = [&]<class R>(R /*reducer*/) {
    executor_.decide(ReportNorm<R>{{}, order, out, limit, factor}, sums_.per_entry,
                     pass_.entry_count);
  };
  if (ord_ == kInfinity) return decide(MaxAbs{});
  decide(Sum{});
}

void Measurement::report_each(Output out) {
  const NormOrder order = measure(false);
  executor_.decide(ReportEachNorm{{}, order, sums_.per_entry, out}, nullptr, pass_.entry_count);
}

void reserve_per_unit(Executor& executor, PerUnit& values, const TensorList<kPair>& work,
                      std::int64_t units) {
  const auto wide = [](const TensorEntry<kPair>& entry) {
    return entry.dtype[0] == DType::float64;
  };
  if (std::ranges::any_of(work.entries, wide)) executor.reserve(values.as_double, units);
  if (!std::ranges::all_of(work.entries, wide)) executor.reserve(values.as_float, units);
}

}  // namespace optimcore::detail
