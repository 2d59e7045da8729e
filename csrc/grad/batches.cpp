#include "optimcore/batches.h"

#include <numeric>

#include "core/aliasing.h"
#include "grad/batch_kernels.h"
#include "grad/measuring.h"

namespace optimcore {

using namespace detail;

namespace {

/// The gradients of a batch of examples, checked, as matrices with an example in each row.
class Batch {
 public:
  Batch(const char* operation, std::span<const Tensor> grads, const Context& context)
      : check(operation, context), aliasing(check, 2 * grads.size()), grads_(grads) {
    check.no_reduce_hook();
    if (grads.empty()) check.fail({"grads"}, "must hold at least one tensor");
    for (std::size_t i = 0; i < grads.size(); ++i) {
      const Dims& shape = grads[i].shape;
      check.floating({"grads", i}, grads[i]);
      if (shape.size() == 0) check.fail({"grads", i}, "must have a batch axis, got shape ()");
      if (i == 0) size = shape[0];
      if (shape[0] != size) {
        check.fail({"grads", i}, "must have " + std::to_string(size) + " examples like " +
                                     check.spell({"grads", 0}) + ", got " +
                                     std::to_string(shape[0]));
      }
      aliasing.read({"grads", i}, grads[i]);
    }
  }

  std::int64_t layer_size(std::size_t i) const {
    return std::accumulate(grads_[i].shape.begin() + 1, grads_[i].shape.end(), std::int64_t{1},
                           std::multiplies());
  }

  void plan_norms(Executor& executor) {
    const std::int64_t entries = size * static_cast<std::int64_t>(grads_.size());
    if (entries > std::numeric_limits<std::int32_t>::max()) {
      check.fail({"grads"}, "has too many examples and tensors for one call");
    }
    rows_ = list(false);
    executor.plan_units(measure_, rows_, UnitNorms::kSums);
    executor.reserve(norms_.as_double, entries);
  }

  /// For each layer, the norm of each example.
  const double* take_norms(const Executor& executor) const {
    executor.reduce_units(UnitNorms{{}, measure_.matrices, norms_}, measure_);
    return norms_.as_double;
  }

  void plan_sums(Executor& executor, std::span<const Tensor> sums) {
    check.length("sums", sums.size(), grads_.size());
    for (std::size_t i = 0; i < sums.size(); ++i) {
      const Tensor example = one_example(grads_[i]);
      check.like({"sums", i}, sums[i], example.shape, compute_dtype(example.dtype));
      aliasing.write({"sums", i}, sums[i]);
      outputs_.add({&sums[i]}, AxisOrder(example));
    }
    aliasing.check_disjoint();
    columns_ = list(true);
    executor.plan_units(add_, columns_, SumExamples::kSums);
    executor.stage(summing.outputs, outputs_.entries);
    executor.stage(summing.output_stride_table, outputs_.stride_table);
  }

  void take_sums(const Executor& executor) {
    summing.matrices = add_.matrices;
    executor.reduce_units(summing, add_);
  }

  Checker check;
  AliasCheck aliasing;
  std::int64_t size = 0;
  SumExamples summing{{}, nullptr, {}, 0, false, 1, nullptr, nullptr};

 private:
  UnitList list(bool by_column) const {
    UnitList list(grads_.size());
    for (std::size_t i = 0; i < grads_.size(); ++i) {
      AxisOrder order(grads_[i]);
      order.move_inwards([](int axis) { return axis != 0; });
      list.add({&grads_[i]}, order, {size, layer_size(i)}, by_column);
    }
    return list;
  }

  std::span<const Tensor> grads_;
  UnitList rows_, columns_;
  TensorList<1> outputs_;
  UnitPass measure_{}, add_{};
  PerUnit norms_;
};

/// `shares` holds the part of the limit for each layer, or just 1 to take the examples whole.
void clip_examples(Batch& batch, std::span<const Tensor> sums,
                   std::span<std::int64_t* const> counts, const Scalar& limit,
                   const std::vector<double>& shares, const Context& context) {
  for (std::size_t i = 0; i < counts.size(); ++i) {
    if (counts[i] == nullptr) batch.check.fail({"counts", i}, "must point to a count");
    batch.aliasing.write({"counts", i}, counts[i], sizeof(std::int64_t));
  }
  const std::vector<std::int64_t*> addresses(counts.begin(), counts.end());
  const auto size = static_cast<std::uint32_t>(batch.size);
  const std::size_t entries = shares.size() * size;
  const bool whole = shares.size() == 1;

  Executor executor(batch.check.device(), context);
  ExampleFactors factors{{},    nullptr, size, static_cast<std::uint32_t>(whole ? sums.size() : 1),
                         limit, nullptr, {},   {}};
  CountClipped counting{{}, nullptr, size, nullptr};
  batch.plan_norms(executor);
  batch.plan_sums(executor, sums);
  const auto is_double = [](const Tensor& sum) { return sum.dtype == DType::float64; };
  factors.rounds_shares = !whole && std::ranges::none_of(sums, is_double);
  executor.stage(factors.shares, shares);
  executor.stage(counting.counts, addresses);
  executor.reserve(factors.factors.as_float, entries);
  executor.reserve(factors.factors.as_double, entries);
  executor.commit();

  factors.norms = batch.take_norms(executor);
  executor.decide(factors, nullptr, entries);
  counting.factors = factors.factors.as_double;
  executor.decide(counting, nullptr, counts.size());
  batch.summing.factors = factors.factors;
  batch.summing.factors_per_layer = whole ? 0 : size;
  batch.summing.has_factors = true;
  batch.take_sums(executor);
}

}  // namespace

void per_example_norms(std::span<const Tensor> grads, const Tensor& out, const Context& context) {
  Batch batch("per_example_norms", grads, context);
  const Output output = batch.check.output({"out"}, out, {batch.size});
  batch.aliasing.write({"out"}, out);
  batch.aliasing.check_disjoint();

  Executor executor(batch.check.device(), context);
  const std::vector<double> shares = {1};
  ExampleFactors report{{},
                        nullptr,
                        static_cast<std::uint32_t>(batch.size),
                        static_cast<std::uint32_t>(grads.size()),
                        kInfinity,
                        nullptr,
                        output,
                        {}};
  batch.plan_norms(executor);
  executor.stage(report.shares, shares);
  executor.commit();
  report.norms = batch.take_norms(executor);
  executor.decide(report, nullptr, batch.size);
}

void per_example_global_norm_clip(std::span<const Tensor> grads, std::span<const Tensor> sums,
                                  std::int64_t* count, const Scalar& l2_norm_clip,
                                  const Context& context) {
  Batch batch("per_example_global_norm_clip", grads, context);
  const Scalar limit = batch.check.scalar({"l2_norm_clip"}, l2_norm_clip, kLimit);
  clip_examples(batch, sums, {&count, 1}, limit, {1}, context);
}

void per_example_layer_norm_clip(std::span<const Tensor> grads, std::span<const Tensor> sums,
                                 std::span<std::int64_t* const> counts,
                                 const LayerClipOptions& options, const Context& context) {
  Batch batch("per_example_layer_norm_clip", grads, context);
  batch.check.length("counts", counts.size(), grads.size());
  const Scalar limit =
      batch.check.scalar({"global_l2_norm_clip"}, options.global_l2_norm_clip, kLimit);
  std::vector<double> shares(grads.size());
  double total = 0;
  for (std::size_t i = 0; i < grads.size(); ++i) {
    total += shares[i] = options.uniform ? 1 : static_cast<double>(batch.layer_size(i));
  }
  for (double& share : shares) share = std::sqrt(share / total);
  clip_examples(batch, sums, counts, limit, shares, context);
}

void batch_mean(std::span<const Tensor> grads, std::span<const Tensor> means,
                const Context& context) {
  if (grads.empty() && means.empty()) return;
  Batch batch("batch_mean", grads, context);
  if (batch.size == 0) batch.check.fail({"grads", 0}, "must have at least one example, got 0");

  Executor executor(batch.check.device(), context);
  batch.plan_sums(executor, means);
  executor.commit();
  batch.summing.scale = 1 / static_cast<double>(batch.size);
  batch.take_sums(executor);
}

void accumulate_grads(std::span<const Tensor> grads, std::span<const Tensor> sums, double weight,
                      const Context& context) {
  Checker check("accumulate_grads", context);
  check.length("grads", grads.size(), sums.size());
  check.number({"weight"}, weight, kNonNegative);
  AliasCheck aliasing(check, sums.size());
  TensorList<kPair> work(sums.size());
  for (std::size_t i = 0; i < sums.size(); ++i) {
    check.like({"sums", i}, sums[i], sums[i].shape, compute_dtype(sums[i].dtype));
    check.partner({"grads", i}, grads[i], sums[i]);
    aliasing.write({"sums", i}, sums[i]);
    aliasing.read({"grads", i}, grads[i]);
    work.add({&sums[i], &grads[i]});
  }
  aliasing.check_disjoint();

  Executor executor(check.device(), context);
  Pass<kPair> pass{};
  executor.plan_map<Accumulate>(pass, work);
  executor.commit();
  executor.map(Accumulate{{}, weight}, pass, Order::forwards);
}

}  // namespace optimcore
