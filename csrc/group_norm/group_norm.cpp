#include "optimcore/group_norm.h"

#include "core/aliasing.h"
#include "core/executor.h"
#include "group_norm/cpu/driver.h"
#include "group_norm/cuda/driver.h"
#include "group_norm/tiling.h"

namespace optimcore {

using namespace detail;

namespace {

/// The checks and the plan that both directions share.
class Preparation {
 public:
  Preparation(const char* operation, GroupNormPass& pass, const Tensor& x,
              const GroupNormOptions& options, const Context& context)
      : check(operation, context), aliasing(check, 3), pass_(pass), x_(x), context_(context) {
    check.no_reduce_hook();
    check.floating({"x"}, x);
    read_shape(options);
    if (options.activation > Activation::silu)
      check.fail({"activation"}, "must be one of its enumerators");
    pass.silu = options.activation == Activation::silu;
    pass.weight = affine({"weight"}, options.weight);
    pass.bias = affine({"bias"}, options.bias);
  }

  void read_statistics(const GroupStatistics& statistics, bool written) {
    const auto table = [&](Name name, const Tensor& tensor) {
      check.like(name, tensor, {pass_.tiling.samples, pass_.tiling.groups},
                 compute_dtype(x_.dtype));
      written ? aliasing.write(name, tensor) : aliasing.read(name, tensor);
      return table_of(tensor);
    };
    pass_.mean = table({"mean"}, statistics.mean);
    pass_.rstd = table({"rstd"}, statistics.rstd);
  }

  Table gradient_of(Name name, const std::optional<Tensor>& gradient,
                    const std::optional<Tensor>& owner) {
    if (!gradient) return {};
    if (!owner) check.fail(name, "must be absent, like what it is the gradient of");
    check.like(name, *gradient, owner->shape, owner->dtype);
    aliasing.write(name, *gradient);
    return table_of(*gradient);
  }

  /// `reserve(executor)` declares the direction's own scratch.
  template <class Direction, class Reserve>
  void run(Direction& pass, const Tensor* out, const Tensor* dy, Reserve reserve) {
    aliasing.check_disjoint();
    GroupTiling& tiling = pass.tiling;
    AxisOrder order(x_);
    order.move_inwards([](int axis) { return axis != 0; });
    tiling.channels_last = order.size() > 0 && order[0] == channel_axis_;
    order.move_inwards(
        [&](int axis) { return axis != 0 && (axis == channel_axis_) == tiling.channels_last; });
    TensorList<kGroupNormOperands> work;
    work.add({&x_, out, dy}, order);
    pass.entry = work.entries[0];

    Executor executor(check.device(), context_);
    const bool on_cuda = executor.on_cuda(
        [&]<class Stream>(Stream) { tile_for_cuda(tiling, pass.entry, cuda::tiling_limits()); });
    if (!on_cuda) tile_for_cpu(tiling);
    Executor::check_chunk_count(tiling.samples * tiling.tiles_per_sample());
    if (pass.entry.strides_at != 0) executor.stage(pass.stride_table, work.stride_table);
    if (!tiling.takes_one_visit() || pass.entry.data[kOutput] == nullptr) {
      executor.reserve(pass.partials, tiling.samples * tiling.groups * tiling.max_partials);
    }
    reserve(executor);
    executor.commit();
    if (executor.on_cuda([&](auto stream) { cuda::group_norm(pass, stream); })) return;
    cpu::group_norm(pass, executor.threads());
  }

  Checker check;
  AliasCheck aliasing;

 private:
  static Table table_of(const Tensor& tensor) {
    return {static_cast<char*>(tensor.data), tensor.strides[0], tensor.strides.end()[-1],
            tensor.dtype};
  }

  void read_shape(const GroupNormOptions& options) {
    const int rank = static_cast<int>(x_.shape.size());
    if (rank < 2)
      check.fail({"x"},
                 "must have a batch axis and a channel axis, got shape " + to_text(x_.shape));
    channel_axis_ = options.channel_axis + (options.channel_axis < 0 ? rank : 0);
    if (channel_axis_ < 1 || channel_axis_ >= rank) {
      check.fail({"channel_axis"}, "must be an axis of " + to_text(x_.shape) +
                                       " after the first, got " +
                                       std::to_string(options.channel_axis));
    }
    const std::int64_t channels = x_.shape[channel_axis_];
    if (channels < 1 || channels > 1 << 30)
      check.fail({"x"}, "must have from 1 to 2^30 channels, got " + std::to_string(channels));
    if (options.num_groups < 1 || channels % options.num_groups != 0) {
      check.fail({"num_groups"}, "must be above 0 and divide the " + std::to_string(channels) +
                                     " channels, got " + std::to_string(options.num_groups));
    }
    GroupTiling& tiling = pass_.tiling;
    tiling.samples = x_.shape[0];
    tiling.channels = static_cast<int>(channels);
    tiling.groups = static_cast<int>(options.num_groups);
    tiling.per_group = tiling.channels / tiling.groups;
    tiling.positions = 1;
    for (int axis = 1; axis < rank; ++axis)
      tiling.positions *= axis != channel_axis_ ? x_.shape[axis] : 1;
    tiling.sample_size = tiling.channels * tiling.positions;
    pass_.per_element = 1 / (static_cast<double>(tiling.positions) * tiling.per_group);
  }

  Table affine(Name name, const std::optional<Tensor>& tensor) {
    if (!tensor) return {};
    check.like(name, *tensor, {pass_.tiling.channels},
               tensor->dtype == DType::float32 ? DType::float32 : x_.dtype);
    aliasing.read(name, *tensor);
    return table_of(*tensor);
  }

  GroupNormPass& pass_;
  const Tensor& x_;
  const Context& context_;
  int channel_axis_ = 1;
};

}  // namespace

void group_norm(const Tensor& x, const Tensor& y, const GroupNormOptions& options,
                const std::optional<GroupStatistics>& statistics_out, const Context& context) {
  GroupNormForward pass{};
  Preparation job("group_norm", pass, x, options, context);
  job.check.number({"eps"}, pass.eps = options.eps, kNonNegative);
  job.check.like({"out"}, y, x.shape, x.dtype);
  job.aliasing.write({"out"}, y);
  if (!same_view(x, y)) job.aliasing.read({"x"}, x);
  if (statistics_out) job.read_statistics(*statistics_out, true);
  job.run(pass, &y, nullptr, [&](Executor& executor) {
    if (!pass.tiling.takes_one_visit())
      executor.reserve(pass.pivots, pass.tiling.samples * pass.tiling.groups);
  });
}

void group_norm_backward(const Tensor& dy, const Tensor& x, const GroupStatistics& statistics,
                         const GroupNormGradients& out, const GroupNormOptions& options,
                         const Context& context) {
  GroupNormBackward pass{};
  Preparation job("group_norm_backward", pass, x, options, context);
  job.check.like({"dy"}, dy, x.shape, x.dtype);
  job.aliasing.read({"x"}, x);
  job.aliasing.read({"dy"}, dy);
  job.read_statistics(statistics, false);
  if (out.dx) {
    job.check.like({"dx"}, *out.dx, x.shape, x.dtype);
    job.aliasing.write({"dx"}, *out.dx);
  }
  pass.dweight = job.gradient_of({"dweight"}, out.dweight, options.weight);
  pass.dbias = job.gradient_of({"dbias"}, out.dbias, options.bias);
  job.run(pass, out.dx ? &*out.dx : nullptr, &dy, [&](Executor& executor) {
    if (!out.dweight && !out.dbias) return;
    // At least one, so that an empty batch still has its zeros reported.
    executor.reserve(pass.channel_sums,
                     1 + pass.tiling.samples * pass.tiling.spans * pass.tiling.channels);
  });
}

}  // namespace optimcore
