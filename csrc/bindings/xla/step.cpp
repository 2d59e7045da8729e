// An optimizer's step as a call from XLA. optimcore/jax/_call.py writes what this reads.
#include <utility>

#include "bindings/xla/frame.h"
#include "core/backend.h"
#include "core/layout.h"
#include "distributed/relay.h"
#include "optim/engine.h"

namespace optimcore::bindings {
namespace {

/// Takes one value after another from a list.
template <class T>
class Reader {
 public:
  explicit Reader(std::span<const T> values) : rest_(values) {}

  std::span<const T> take(std::size_t count) {
    if (count > rest_.size()) throw ValueError("this call was made for another optimcore");
    return std::exchange(rest_, rest_.subspan(count)).first(count);
  }
  const T& next() { return take(1)[0]; }
  std::span<const T> rest() const { return rest_; }

 private:
  std::span<const T> rest_;
};

/// How a rule sees a leaf: with its axes in another order, or if there are none as a vector.
Tensor arranged(const Tensor& tensor, std::span<const std::int64_t> axes) {
  return axes.size() == tensor.shape.size() ? detail::permuted(tensor, axes) : detail::flat(tensor);
}

/// in: the traced numbers (lr, the global norm, its limit, and then any options), the noise words,
/// each parameter's gradient and, with updates, its weight, and then what `out` aliases.
/// out: any updates, and then in place: the counts, any buffers of a `Relay`, and for
/// each parameter its weight (without updates) and its other slots.
/// numbers: the packed groups.
/// integers: how many such buffers there are, are known and are wanted; whether to write updates,
/// to measure and to skip; the traced options, each as its group, its place among that group's
/// numbers and its place among the traced; and the parameters, each as its position, its group, its
/// axes and, if it is a shard, its whole shape. Each list comes after its length.
class StepCall {
 public:
  StepCall(Frame& frame, detail::Engine& engine)
      : f_(frame),
        engine_(engine),
        schema_(detail::schema_named(frame.operation)),
        check_(schema_.name, frame.context),
        integers_(frame.integers),
        in_(frame.in) {}

  void run() {
    const auto relayed = integers_.take(3);
    const bool writes_updates = integers_.next() != 0, measures = integers_.next() != 0;
    StepOptions options{.skip_nonfinite = integers_.next() != 0};
    numbers_ = in_.next();
    traced_.noise_words = static_cast<const std::uint32_t*>(in_.next().data);
    if (measures) {
      options.grad_norm = number(1);
      traced_.max_grad_norm = check_.scalar({"max_grad_norm"}, number(2), detail::kMaxGradNorm);
    }
    engine_.begin();
    add_groups();

    const auto count = static_cast<std::size_t>(integers_.next());
    const std::span<const Tensor> updates = std::span(f_.out).first(writes_updates ? count : 0);
    Reader<Tensor> written(std::span(f_.out).subspan(updates.size()));
    if (f_.context.workspace == nullptr) {  // Otherwise it is a dry run.
      copy_unless_aliased(written.rest());
      // XLA maps new memory for these at every step, and faulting it in outlasts the step.
      if (!numbers_.device.is_cuda()) detail::ask_for_huge_pages(updates);
    }
    auto* counts = static_cast<std::int64_t*>(written.next().data);
    detail::Relay relay(written.take(relayed[0]), relayed[1], relayed[2], f_.context);
    for (std::size_t i = 0; i < count; ++i)
      select(counts + i, writes_updates ? &updates[i] : nullptr, written);
    engine_.set_traced(std::move(traced_));
    try {
      engine_.step(check_, options, f_.context,
                   {.communicator = relayed[0] > 0 ? &relay : nullptr});
    } catch (const detail::Relay::Pause&) {  // NOLINT(bugprone-empty-catch): the next call goes on.
    }
  }

 private:
  Scalar number(std::int64_t k) const {
    return {static_cast<char*>(numbers_.data) + k * size_of(numbers_.dtype), numbers_.dtype,
            numbers_.device};
  }

  void add_groups() {
    std::vector<detail::Hyperparameters> groups;
    for (auto packed = f_.numbers; !packed.empty();) {
      groups.push_back(schema_.defaults());
      groups.back().unpack(packed, number(0));
      engine_groups_.push_back(engine_.add_group(groups.back()));
    }
    for (auto left = integers_.next(); left > 0; --left) {
      const auto given = integers_.take(3);
      const auto [field, offset] = groups.at(given[0]).packed_number(given[1]);
      if (field == nullptr) throw ValueError("that hyperparameter cannot be traced");
      const Scalar value = check_.scalar({field->name}, number(given[2]), field->range);
      traced_.options.push_back(
          {static_cast<std::uint32_t>(engine_groups_[given[0]]), offset, value});
    }
  }

  /// XLA may give a result other memory than its alias, when it fuses the call with slices.
  void copy_unless_aliased(std::span<const Tensor> written) const {
    const detail::Backend backend(numbers_.device, f_.context);
    const std::span<const Tensor> given = std::span(f_.in).last(written.size());
    for (std::size_t k = 0; k < written.size(); ++k) {
      if (given[k].data != written[k].data)
        backend.copy(written[k].data, given[k].data, detail::bytes_of(written[k]));
    }
  }

  void select(std::int64_t* count, const Tensor* update, Reader<Tensor>& written) {
    const auto position = static_cast<std::size_t>(integers_.next());
    const detail::GroupHandle group = engine_groups_.at(integers_.next());
    const auto axes = integers_.take(integers_.next());
    const auto whole_shape = integers_.take(integers_.next());
    detail::ParameterRecord& param = engine_.record(position);
    const Tensor& grad = in_.next();
    const Tensor& weight = update != nullptr ? in_.next() : written.next();
    check_.floating({"params", position}, weight);
    check_.shape({"grads", position}, grad, weight.shape);
    engine_.bind(param.weight, arranged(weight, axes));
    engine_.bind_gradient(param.grad, arranged(grad, axes));
    update != nullptr ? engine_.bind(param.update, arranged(*update, axes))
                      : engine_.unbind(param.update);
    std::optional<detail::Placement> placement;
    if (!whole_shape.empty()) {
      // XLA knows which axes are cut, and the noise words have the true offset.
      placement = detail::Placement::of(Dims(whole_shape), {}, {}, {});
      placement->cut_axes = ~std::uint64_t{0};
    }
    engine_.set_placement(param, std::move(placement));
    engine_.select(check_, position, group);

    engine_.bind(param.state[0], view(count, DType::int64, {}, weight.device));
    for (std::size_t k = 1; k < param.state.size(); ++k) {
      const detail::StateSlot& slot = (*param.slots)[k];
      Tensor tensor = written.next();
      // A statistic is stored with its axes in the order in which the rule sees them.
      if (slot.role == detail::Role::scales) {
        tensor = detail::flat(tensor);
      } else if (slot.role != detail::Role::statistic ||
                 (axes.size() != tensor.shape.size() && !schema_.is_traced)) {
        tensor = arranged(tensor, axes);
      }
      engine_.bind(param.state[k], tensor);
    }
  }

  Frame& f_;
  detail::Engine& engine_;
  const detail::Schema& schema_;
  detail::Checker check_;
  Reader<std::int64_t> integers_;
  Reader<Tensor> in_;
  Tensor numbers_;
  detail::Traced traced_;
  std::vector<detail::GroupHandle> engine_groups_;
};

}  // namespace

void run_step(Frame& frame) {
  thread_local detail::Engine engine;
  StepCall(frame, engine).run();
}

}  // namespace optimcore::bindings
