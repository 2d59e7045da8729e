// What each call from XLA does. This runs without the GIL.
#include <map>

#include "bindings/xla/frame.h"
#include "core/check.h"
#include "core/layout.h"
#include "optim/muon/orthogonalize.h"
#include "optim/state/recode.h"
#include "optimcore/optimcore.h"

namespace optimcore::bindings {
namespace {

using Tensors = std::span<const Tensor>;

std::int64_t* counts_in(const Tensor& tensor) { return static_cast<std::int64_t*>(tensor.data); }

/// in: float32 values. out: their int8 codes, and the scales. integers: whether they are squares.
void encode(Frame& f) {
  detail::recode({f.in.at(0)}, {f.out.at(0), detail::flat(f.out.at(1))}, f.integers[0] != 0,
                 f.context);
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
void clip_each_example(Frame& f) {
  const Tensors sums = Tensors(f.out).subspan(1);
  const Tensors grads = grads_in(f, sums.size());
  if (f.integers[0] == 0)
    return per_example_global_norm_clip(grads, sums, counts_in(f.out[0]), f.scalar(0), f.context);
  std::vector<std::int64_t*> counts(sums.size());
  for (std::size_t i = 0; i < counts.size(); ++i) counts[i] = counts_in(f.out[0]) + i;
  per_example_layer_norm_clip(grads, sums, counts, {f.scalar(0), f.integers[1] != 0}, f.context);
}

/// numbers: Muon's packed options.
void orthogonalize_all(Frame& f) {
  detail::Hyperparameters group = detail::schema_named("Muon").defaults();
  group.unpack(f.numbers, 0.0);
  detail::orthogonalize(f.in, f.out, group, f.context);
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
      {"encode", encode},
      {"orthogonalize", orthogonalize_all},
      {"per_example_clip", clip_each_example},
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
  (found != kOperations.end() ? found->second : run_step)(frame);
}

}  // namespace optimcore::bindings
