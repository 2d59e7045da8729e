// The adapter behind the plain Python optimizers, which own their state. Their lock admits one
// thread at a time.
#include <pybind11/stl.h>

#include "bindings/python/bind.h"
#include "bindings/python/engine_adapter.h"
#include "bindings/python/values.h"
#include "core/backend.h"
#include "core/pinned.h"
#include "optim/state/allocator.h"

namespace optimcore::bindings {
namespace {

using detail::Role;

class PlainOptimizer : public EngineAdapter {
 public:
  explicit PlainOptimizer(const std::string& rule)
      : schema_(detail::schema_named(rule)), grads_label_(std::string(schema_.name) + ": grads") {}

  /// Takes on the first tree, or a list to append to it, and gives its leaves state. `groups` are
  /// the new ones, and `membership` counts among all.
  void extend(const std::shared_ptr<Tree>& part, const std::vector<std::size_t>& membership,
              const py::list& groups) {
    Call call(schema_.name, [&](std::size_t leaf) {
      Tree joined = tree_ ? *tree_ : *part;
      if (tree_) joined.append(*part);
      return joined.path(leaf);
    });
    const std::vector<Tensor> weights = read_new_weights(call, part->leaves());
    std::vector<Hyperparameters> read;
    for (const py::handle values : groups) {
      const std::size_t g = state_.group_count() + read.size();
      const std::size_t label = detail::group_label(g, state_.group_count() + groups.size());
      read.push_back(checked_group(call, schema_, values, label));
    }
    const auto added = state_.prepare(call.check(), weights, std::move(read), membership);
    std::vector<py::object> owners(weights.size());
    std::vector<Tensor> averaged, averages;
    for (std::size_t i = 0; i < weights.size(); ++i) {
      const detail::StateSlot& last = added.slots[i]->back();
      if (last.role != Role::average) continue;
      const Result average = last.is_offloaded ? call.pinned(last.layout) : call.empty(last.layout);
      owners[i] = average.array;
      averaged.push_back(weights[i]);
      averages.push_back(average.tensor);
    }
    const Result block = call.empty(DType::int64, {static_cast<std::int64_t>(added.bytes / 8)});
    call.run(
        [&](const Context& context) { start({&block.tensor, 1}, averaged, averages, context); });

    state_.extend(added, block.tensor);
    blocks_.push_back(block.array);
    averages_.insert(averages_.end(), owners.begin(), owners.end());
    tree_ ? tree_->append(*part) : void(tree_ = part);
  }

  /// Refuses hyperparameters that are invalid, or need state that group `g` does not have.
  void check_group(const py::dict& values, std::size_t g) {
    Call call(schema_.name, paths_in(tree_.get()));
    anchor(call);
    const std::size_t label = detail::group_label(g, state_.group_count());
    state_.check_suffices(call.check(), g, checked_group(call, schema_, values, label));
  }

  void check_shared(const py::dict& values) const {
    Call call(schema_.name);
    read_shared(call.check(), values);
  }

  /// Each of `groups` is a list of dicts that override `defaults`, each later one taking
  /// precedence.
  py::tuple step(const py::object& grads, const py::dict& defaults, const py::list& groups,
                 const py::dict& shared, const py::object& grad_scale, const py::object& grad_norm,
                 std::optional<int> mode, bool tracks_norms) {
    Call call(schema_.name, paths_in(tree_.get()), &workspace);
    const Tree::Present present = tree_->match(grads, grads_label_);
    call.expect(present.size());
    StepOptions options = mode ? StepOptions{} : read_shared(call.check(), shared);
    const bool measures = (options.max_grad_norm || options.skip_nonfinite) && grad_norm.is_none();
    present.empty() ? anchor(call) : call.adopt(tree_->leaves()[0], state_.device());

    engine.begin();
    const Hyperparameters common = read_group(call, schema_.defaults(), defaults);
    std::unordered_map<std::size_t, detail::GroupHandle> handles;
    std::vector<Hyperparameters> used;
    const auto add_group = [&](std::size_t g) {
      Hyperparameters group = common;
      for (const py::handle values : py::list(groups[g]))
        group = read_group(call, group, values, g);
      const std::size_t label = detail::group_label(g, groups.size());
      if (schema_.is_traced) used.push_back(group);
      return handles.emplace(g, engine.add_group(group, label)).first;
    };
    for (std::size_t g = 0; schema_.has_group_state && g < state_.group_count(); ++g) {
      add_group(g);
      state_.bind_group(engine, g);
    }
    if (present.empty() && handles.empty()) engine.add_group(common);
    auto handle = handles.end();
    DType norm_dtype = DType::float32;
    std::size_t next = 0;
    for (const auto& [i, grad] : present) {
      while (measures && next++ < i) engine.select_idle(next - 1);
      const std::size_t g = state_.group_of(i);
      if (handle == handles.end() || handle->first != g) handle = handles.find(g);
      if (handle == handles.end()) handle = add_group(g);
      select(call, i, grad, handle->second);
      if (state_.dtype_of(i) == DType::float64) norm_dtype = DType::float64;
    }

    if (!grad_scale.is_none()) options.grad_scale = read_scalar(call, grad_scale, {"grad_scale"});
    if (!grad_norm.is_none()) options.grad_norm = read_scalar(call, grad_norm, {"grad_norm"});
    if (schema_.always_needs_whole_tensors || schema_.needs_all_tensors ||
        std::ranges::any_of(used, &Hyperparameters::needs_whole_tensors))
      call.require_whole("use optimcore.torch");
    if (measures) call.require_whole("pass the whole norm as grad_norm");
    if (tracks_norms) call.require_whole("track its norms with optimcore.torch");
    if (!mode) options.step_count = static_cast<std::int64_t*>(state_.step_count().data);
    return take_step(call, options, norm_dtype, {.mode = mode},
                     tracks_norms ? std::ssize(averages_) : 0);
  }

  py::object averages() const {
    Call call(schema_.name, paths_in(tree_.get()));
    anchor(call);
    Leaves leaves(averages_.size(), py::none());
    for (std::size_t i = 0; i < averages_.size(); ++i) {
      const py::object& own = averages_[i];
      // A view, so that only its memory can be changed under us, and not its shape.
      if (own) leaves[i] = kind_of(own).first_class ? own[py::ellipsis()] : call.deliver({own, {}});
    }
    return std::ranges::all_of(leaves, &py::object::is_none) ? py::none() : tree_->rebuild(leaves);
  }

  py::object step_count() const {
    Call call(schema_.name, paths_in(tree_.get()));
    anchor(call);
    const Result count = call.empty(DType::int64);
    call.run([&](const Context& context) {
      detail::Backend(call.device(), context)
          .copy(count.tensor.data, state_.step_count().data, sizeof(std::int64_t));
    });
    return call.deliver(count);
  }

  void reset() const {
    Call call(schema_.name, paths_in(tree_.get()));
    anchor(call);
    std::vector<Tensor> weights, averages;
    for (std::size_t i = 0; i < averages_.size(); ++i) {
      if (!averages_[i]) continue;
      averages.push_back(state_tensor(call, i, state_.slots(i).size() - 1));
      call.read(tree_->leaves()[i], Use::read, {"params", i}, weights.emplace_back());
      call.check().like({"params", i}, weights.back(), averages.back().shape, state_.dtype_of(i));
    }
    call.run([&](const Context& context) { start(state_.blocks(), weights, averages, context); });
  }

  /// The path and the slots of each owner of state: the parameters, then any groups that have it.
  py::list slots() const {
    py::list owners;
    for (std::size_t i = 0, count = averages_.size(); i < state_.size(); ++i) {
      const std::string path =
          i < count ? "params" + tree_->path(i) : "groups[" + std::to_string(i - count) + "]";
      owners.append(py::make_tuple(path, describe(state_.slots(i))));
    }
    return owners;
  }

  /// Copies between state and numpy arrays of its layout, and waits. Each array comes with its
  /// owner and slot. Without an owner it stands for the optimizer's own count.
  using Copy = std::tuple<std::optional<std::size_t>, std::size_t, py::array>;
  void transfer(std::vector<Copy> copies, bool to_host) const {
    Call call(schema_.name, paths_in(tree_.get()));
    anchor(call);
    std::vector<std::tuple<void*, const void*, std::size_t>> moves;
    for (auto& [i, k, array] : copies) {
      const Tensor own = i ? state_tensor(call, *i, k) : state_.step_count();
      const std::size_t bytes = detail::bytes_of(own);
      if (std::cmp_not_equal(array.nbytes(), bytes))
        throw py::value_error("an array does not fit the state that it is a copy of");
      moves.emplace_back(to_host ? array.mutable_data() : own.data,
                         to_host ? own.data : array.data(), bytes);
    }
    call.run([&](const Context& context) {
      const detail::Backend backend(call.device(), context);
      for (const auto& [to, from, bytes] : moves) backend.copy(to, from, bytes);
      backend.synchronize();
    });
  }

 private:
  static void start(std::span<const Tensor> blocks, std::span<const Tensor> weights,
                    std::span<const Tensor> averages, const Context& context) {
    detail::start_state(blocks, weights, averages, context);
    const auto offloaded = [&](const Tensor& x) { return x.device != blocks[0].device; };
    if (std::ranges::any_of(averages, offloaded)) finish_transfers(blocks[0].device, context);
  }

  std::vector<Tensor> read_new_weights(Call& call, const Leaves& leaves) {
    const auto read_all = [&](const Leaves& some, std::size_t first, std::vector<Tensor>& out) {
      out.reserve(out.size() + some.size());
      for (const py::handle leaf : some)
        call.read(leaf, Use::write, {"params", first++}, out.emplace_back());
    };
    if (tree_) anchor(call);
    std::vector<Tensor> weights;
    read_all(leaves, averages_.size(), weights);
    detail::check_weights(call.check(), weights, averages_.size());
    // The old weights are looked at only if a new one lies where they were.
    const auto near_old = [&](const Tensor& w) { return memory_.touches(detail::interval_of(w)); };
    if (tree_ && std::ranges::any_of(weights, near_old)) {
      std::vector<Tensor> all;
      read_all(tree_->leaves(), 0, all);
      all.insert(all.end(), weights.begin(), weights.end());
      detail::check_weights(call.check(), all);
    }
    memory_.add(weights);
    call.forget_writes();
    return weights;
  }

  void select(Call& call, std::size_t i, py::handle grad, detail::GroupHandle group) {
    const py::handle leaf = tree_->leaves()[i];
    ParameterRecord& record = engine.record(i);
    bind(call, record.weight, leaf, Use::write, {"params", i});
    state_.check_weight(call.check(), i, *record.weight.layout);
    bind(call, record.grad, grad, Use::read, {"grads", i});
    if (engine.select(call.check(), i, group)) {
      state_.bind(engine, i);
      set_placement(record, kind_of(leaf).is_dtensor()
                                ? call_with(kind_of(leaf).library.attr("placement"), leaf)
                                : py::none());
    }
    if (averages_[i] && record.slots->back().role == Role::average)
      engine.bind(record.state.back(), state_tensor(call, i, state_.slots(i).size() - 1));
  }

  /// Users can move an average's memory, so that is read afresh. They cannot reach the rest.
  Tensor state_tensor(Call& call, std::size_t i, std::size_t k) const {
    Tensor tensor = state_.tensor(i, k);
    if (state_.slots(i)[k].role != Role::average) return tensor;
    const py::object& average = averages_[i];
    if (!kind_of(average).first_class) return average.cast<const Buffer&>().tensor;
    Tensor now;
    read_array(average, kind_of(average), now, call.check(), {"params", i, "ema"});
    const Name name{"params", i, "ema"};
    const bool offloaded = state_.slots(i)[k].is_offloaded;
    call.check().like(name, offloaded ? mapped(call.check(), name, now, state_.device()) : now,
                      tensor.shape, tensor.dtype);
    return now;
  }

  /// Puts a call in the parameters' library, device and stream.
  void anchor(Call& call) const {
    Tensor first;
    call.read(tree_->leaves()[0], Use::measure, {"params", 0}, first);
    call.check().valid({"params", 0}, first);
    first.dtype = state_.dtype_of(0);  // Only a step minds if that has changed.
    state_.check_weight(call.check(), 0, first);
  }

  const Schema& schema_;
  std::string grads_label_;
  std::shared_ptr<Tree> tree_;
  detail::IntervalSet memory_;  ///< Where the weights were when they were added.
  detail::OwnedState state_{detail::OwnedState::Averages::apart};
  std::vector<py::object> blocks_;
  std::vector<py::object> averages_;  ///< For each parameter: null, or an array as users see it.
};

}  // namespace

void bind_optimizer(py::module_& module) {
  py::class_<Tree, std::shared_ptr<Tree>>(module, "Tree")
      .def(py::init<py::handle, std::string, py::handle>())
      .def("leaves", &Tree::leaves)
      .def("unwrapped", [](const Tree& tree) { return tree.rebuild(tree.leaves()); })
      .def_readonly("wrappers", &Tree::wrappers)
      .def_readonly("membership", &Tree::membership);
  py::class_<EngineAdapter>(module, "EngineAdapter").def("statistics", &EngineAdapter::statistics);
  py::class_<PlainOptimizer, EngineAdapter>(module, "PlainOptimizer")
      .def(py::init<const std::string&>())
      .def("extend", &PlainOptimizer::extend)
      .def("check_group", &PlainOptimizer::check_group)
      .def("check_shared", &PlainOptimizer::check_shared)
      .def("averages", &PlainOptimizer::averages)
      .def("step", &PlainOptimizer::step)
      .def("step_count", &PlainOptimizer::step_count)
      .def("reset", &PlainOptimizer::reset)
      .def("slots", &PlainOptimizer::slots)
      .def("transfer", &PlainOptimizer::transfer);
}

}  // namespace optimcore::bindings
