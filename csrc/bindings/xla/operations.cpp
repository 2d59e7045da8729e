// What each call from XLA does. This runs without the GIL.
#include <map>

#include "bindings/xla/frame.h"
#include "core/backend.h"
#include "optim/engine.h"
#include "optimcore/optimcore.h"

namespace optimcore::bindings {
namespace {

using Tensors = std::span<const Tensor>;

std::int64_t* counts_in(const Tensor& tensor) { return static_cast<std::int64_t*>(tensor.data); }

/// Copies a vector of magnitudes to one of another precision: each is its own 1-norm.
void convert(const Tensor& from, const Tensor& to, Context context) {
  std::vector<Tensor> each;
  each.reserve(from.size());
  for (std::int64_t i = 0; i < from.size(); ++i) {
    each.push_back(
        view(static_cast<char*>(from.data) + i * size_of(from.dtype), from.dtype, {}, from.device));
  }
  context.reduce = nullptr;
  tensor_norms(each, view(to.data, to.dtype, {from.size()}, to.device), 1, context);
}

/// in: lr, the global norm, then the gradients, and then what `out` aliases.
/// out: the counts, two sums for each weight if in parts, the weights, and each further slot in
/// turn. numbers: max_grad_norm, then the packed groups. integers: the part, whether the norm is
/// given, skip_nonfinite, and each weight's group.
void step(Frame& f) {
  const detail::Schema& schema = detail::schema_named(f.operation);
  const auto part = static_cast<detail::Part>(f.integers[0]);
  const auto membership = f.integers.subspan(3);
  const std::size_t count = membership.size();
  const Device device = f.out.at(0).device;
  // XLA may give a result other memory than its alias, when it fuses the call with slices.
  const detail::Backend backend(device, f.context);
  for (std::size_t k = 0; 2 + count + k < f.in.size(); ++k) {
    const void* given = f.in[2 + count + k].data;
    if (given != f.out.at(k).data) backend.copy(f.out[k].data, given, detail::bytes_of(f.out[k]));
  }

  thread_local detail::Engine engine;
  detail::Checker check(schema.name, f.context);
  engine.begin();
  for (auto numbers = f.numbers.subspan(1); !numbers.empty();) {
    detail::Hyperparameters group = schema.defaults();
    group.unpack(numbers, f.scalar(0));
    engine.add_group(group);
  }
  for (std::size_t i = 0; i < count; ++i) {
    detail::ParameterRecord& param = engine.record(i);
    engine.bind(param.weight, f.out.at(2 + i));
    engine.bind_gradient(param.grad, f.in.at(2 + i));
    engine.select(check, i, membership[i]);
    engine.bind(param.state[0], view(counts_in(f.out[0]) + i, DType::int64, {}, device));
    for (std::size_t k = 1; k < param.state.size(); ++k)
      engine.bind(param.state[k], f.out.at(2 + k * count + i));
  }
  StepOptions options;
  if (f.integers[1] != 0)
    options = {.max_grad_norm = f.numbers[0],
               .skip_nonfinite = f.integers[2] != 0,
               .grad_norm = f.scalar(1)};
  if (part != detail::Part::whole) {
    f.context.reduce = [&](const Totals& totals) {
      const Tensor own = view(totals.values, DType::float64, {f.out[1].size()}, f.out[1].device);
      const bool exports = part == detail::Part::first;
      convert(exports ? own : f.out[1], exports ? f.out[1] : own, f.context);
    };
  }
  engine.step(check, options, f.context, part);
}

/// integers: an encoded `UnitAxes`.
UnitAxes axes_in(const Frame& f) {
  return {static_cast<UnitAxes::Kind>(f.integers[0]), {f.integers.begin() + 1, f.integers.end()}};
}

/// in: x, weight, bias. numbers: eps. integers: the groups, the activation, the channel axis.
GroupNormOptions group_options(const Frame& f) {
  return {f.integers[0],
          f.in.at(1),
          f.in.at(2),
          f.numbers[0],
          static_cast<Activation>(f.integers[1]),
          static_cast<int>(f.integers[2])};
}

/// The clips take their limit first, and then the gradients.
Tensors grads_in(const Frame& f, std::size_t count) { return Tensors(f.in).subspan(1, count); }

/// out: the counts, and then the sums. integers: whether by layer, and whether uniform.
void clip_examples(Frame& f) {
  const Tensors sums = Tensors(f.out).subspan(1);
  const Tensors grads = grads_in(f, sums.size());
  if (f.integers[0] == 0)
    return per_example_global_norm_clip(grads, sums, counts_in(f.out[0]), f.scalar(0), f.context);
  std::vector<std::int64_t*> counts(sums.size());
  for (std::size_t i = 0; i < counts.size(); ++i) counts[i] = counts_in(f.out[0]) + i;
  per_example_layer_norm_clip(grads, sums, counts, {f.scalar(0), f.integers[1] != 0}, f.context);
}

}  // namespace

Scalar Frame::scalar(std::size_t input) const {
  const Tensor& number = in.at(input);
  if (number.shape.size() == 0) return {number.data, number.dtype, number.device};
  throw ValueError(std::string(operation) +
                   ": a limit or a rate must be a single number, got shape " +
                   detail::to_text(number.shape));
}

void run_operation(Frame& frame) {
  static const std::map<std::string_view, void (*)(Frame&)> kOperations = {
      {"tensor_norms", [](Frame& f) { tensor_norms(f.in, f.out.at(0), f.numbers[0], f.context); }},
      {"unitwise_norm",
       [](Frame& f) { unitwise_norm(f.in.at(0), f.out.at(0), axes_in(f), f.context); }},
      {"clip", [](Frame& f) { clip(grads_in(f, f.out.size()), f.out, f.scalar(0), f.context); }},
      {"clip_by_global_norm",
       [](Frame& f) {
         clip_by_global_norm(grads_in(f, f.out.size()), f.out, {f.scalar(0)}, f.context);
       }},
      {"clip_by_block_rms",
       [](Frame& f) {
         clip_by_block_rms(grads_in(f, f.out.size()), f.out, f.scalar(0), f.context);
       }},
      {"adaptive_grad_clip",
       [](Frame& f) {
         adaptive_grad_clip(grads_in(f, f.out.size()), Tensors(f.in).last(f.out.size()), f.out,
                            {f.scalar(0), f.numbers[0], axes_in(f)}, f.context);
       }},
      {"per_example_clip", clip_examples},
      {"group_norm",
       [](Frame& f) {
         group_norm(f.in.at(0), f.out.at(0), group_options(f),
                    GroupStatistics{f.out.at(1), f.out.at(2)}, f.context);
       }},
      {"group_norm_backward",
       [](Frame& f) {
         group_norm_backward(f.in.at(3), f.in[0], {f.in.at(4), f.in.at(5)},
                             {f.out.at(0), f.out.at(1), f.out.at(2)}, group_options(f), f.context);
       }},
  };
  // Any other name is a rule's.
  const auto found = kOperations.find(frame.operation);
  (found != kOperations.end() ? found->second : step)(frame);
}

}  // namespace optimcore::bindings
