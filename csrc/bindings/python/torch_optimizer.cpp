// The adapter behind optimcore.torch. torch's own groups and state are read afresh at every step,
// as users and libraries change them at will. The optimizer's lock admits one thread at a time.
#include <pybind11/stl.h>

#include "bindings/python/bind.h"
#include "bindings/python/engine_adapter.h"
#include "bindings/python/state_finder.h"
#include "bindings/python/values.h"
#include "core/pinned.h"

namespace optimcore::bindings {
namespace {

py::object helper(const char* module, const char* name) {
  return py::module_::import((std::string("optimcore.torch.") + module).c_str()).attr(name);
}

/// How messages name the parameter at `position`: by its name if it has one.
std::string path_of(const py::list& groups, std::size_t position) {
  return call_with(helper("_groups", "path_of"), groups, position).cast<std::string>();
}

/// The tensors of a group that are smaller than this keep float32 moments.
std::int64_t least_compressed(const Checker& check, const py::dict& values) {
  static const py::handle kKey = interned("min_8bit_size");
  return values.contains(kKey) ? read_integer(check, py::object(values[kKey]), {"min_8bit_size"})
                               : 0;
}

Hyperparameters uncompressed(Hyperparameters group) {
  group.copy_field(*group.schema().field("state_dtype"), group.schema().defaults());
  return group;
}

/// Whether the call's kernels can read the number where it is.
bool is_in_reach(const Call& call, const std::optional<Scalar>& number) {
  return !number || !number->device.is_cuda() || number->device == call.device();
}

class TorchOptimizer {
 public:
  /// A parameter's position in the whole list, its group's, and the parameter.
  using Member = std::tuple<std::size_t, std::size_t, py::object>;

  /// `rule_of(group)` names each group's rule. If it is None, all follow `rule`.
  TorchOptimizer(const std::string& rule, py::object rule_of)
      : schema_(detail::schema_named(rule)), rule_of_(std::move(rule_of)) {
    const detail::StateDeclaration declaration = schema_.defaults().declaration();
    for (const detail::SlotSpec& spec : declaration.group_statistics)
      group_keys_.push_back(interned(spec.name));
  }

  void check(const py::list& groups) const {
    std::optional<Hyperparameters> first;
    std::optional<StepOptions> shared;
    for (std::size_t g = 0; g < groups.size(); ++g) {
      Call call(schema_.name);  // Each group's learning rate may be on a device of its own.
      Hyperparameters group = read(call, groups, g, shared);
      group.validate(call.check(), detail::group_label(g, groups.size()));
      least_compressed(call.check(), groups[g]);
      if (!first) first = group;
      group.check_agreement(call.check(), g, *first);
    }
  }

  /// Refuses a parameter of the valid group `g` whose shape or dtype does not suit it.
  void check_weights(const py::list& groups, std::size_t g, std::size_t position) const {
    Call call(schema_.name, [&](std::size_t i) { return path_of(groups, i); });
    std::optional<StepOptions> shared;
    const Hyperparameters group = read(call, groups, g, shared);
    for (const py::handle param : py::list(groups[g][params_key_])) {
      const auto shape = param.attr("shape").cast<std::vector<std::int64_t>>();
      const auto name = py::str(param.attr("dtype")).cast<std::string>();
      if (const auto dtype = detail::dtype_named(name.substr(name.find('.') + 1)))
        group.check_dtype(call.check(), position, *dtype);
      group.check_shape(call.check(), position++, Dims(shape));
    }
  }

  /// The state that a plain, real tensor needs. It stands for a parameter of `whole_size` elements.
  py::list slots(const py::dict& values, py::handle param, std::size_t position,
                 std::int64_t whole_size) const {
    Call call(schema_.name);
    Tensor weight;
    call.read(param, Use::measure, {"params", position}, weight);
    call.check().floating({"params", position}, weight);
    Hyperparameters group = schema_for(values).defaults();
    read_group(call, group, values, Name::kWhole, OtherKeys::ignored);
    if (whole_size < least_compressed(call.check(), values)) group = uncompressed(group);
    return describe(detail::slots_for(group.for_shape(weight.shape).declaration(), weight));
  }

  /// Steps the `members`, or if there are none all parameters, by their own gradients. Returns the
  /// norm and whether the step was skipped. Unless the state has just been `fitted`, it answers
  /// None, having done nothing, if that may need fitting or the tensors span devices. The ranks of
  /// a `shard_group` hold the rest of the tensors, for a rule that needs all. `squares` is for
  /// `Engine::set_squares`.
  py::object step(const py::list& groups, const py::dict& state,
                  const std::optional<std::vector<Member>>& members, bool fitted,
                  const py::object& grad_scale, const py::object& grad_norm,
                  const py::object& skip_if, const py::object& shard_group, Part part,
                  const py::object& squares) {
    Call call(schema_.name, [&](std::size_t i) { return path_of(groups, i); }, &adapter_.workspace);
    Step step{call, groups, StateFinder(state), fitted, part};
    call.expect(members ? members->size() : known_.size());
    adapter_.engine.begin();
    for (std::size_t g = 0; schema_.has_group_state && g < groups.size(); ++g) {
      if (!open_with_state(step, g)) return py::none();
    }
    if (members) {
      for (const auto& [position, group, param] : *members) {
        if (!select(step, position, group, param)) return py::none();
      }
    }
    for (std::size_t g = 0, position = 0; !members && g < groups.size(); ++g) {
      for (const py::handle param : py::list(groups[g][params_key_])) {
        if (!select(step, position++, g, call.hold(param))) return py::none();
      }
    }
    if (!step.shared) return py::none();  // There is no gradient.
    StepOptions options = is_switch(part) ? StepOptions{} : *step.shared;
    if (!grad_scale.is_none()) options.grad_scale = read_scalar(call, grad_scale, {"grad_scale"});
    if (!grad_norm.is_none()) options.grad_norm = read_scalar(call, grad_norm, {"grad_norm"});
    if (!skip_if.is_none()) options.skip_if = read_scalar(call, skip_if, {"found_inf"});
    if (!is_in_reach(call, options.grad_scale) || !is_in_reach(call, options.skip_if) ||
        !is_in_reach(call, options.grad_norm))
      return py::none();
    if (!squares.is_none()) {
      Tensor given;
      call.read(squares, Use::measure, {"squares"}, given);
      adapter_.engine.set_squares(given);
    }

    const py::object reduction = reduction_for(step);
    call.reduce_with(shard_group.is_none() ? py::handle(reduction)
                                           : call.hold(call_with(helper("_ranks", "summing_over"),
                                                                 shard_group, reduction)));
    if (options.skip_if && !reduction.is_none())
      options.skip_if =
          read_scalar(call, call.hold(call_with(reduction.attr("any"), skip_if)), {"found_inf"});
    if (!reduction.is_none()) adapter_.engine.set_exchange(exchange_for(step));
    return adapter_.step(call, options, step.norm_dtype, part);
  }

  /// Has the next step ask for the state to be fitted.
  void mark_unfitted() {
    for (Known& known : known_) known.fitted = false;
  }

  py::dict statistics() const { return adapter_.statistics(); }

 private:
  /// What is kept about each position beside the engine's record.
  struct Known {
    bool fitted = false;
    bool is_complex = false;
    std::vector<py::handle> keys;  ///< For each slot.
    py::object spec;               ///< Of a DTensor.
    py::object grad_spec;          ///< One that was found to be spread alike.
    /// torch is slow to export a tensor that only Python refers to, so this holds the count.
    /// Moments are not held, as their memory must be freed when a user drops them.
    py::object count_capsule;
  };

  /// A parameter, with its row in the engine's totals and its position in the whole list.
  struct Row {
    std::size_t row, position;
    PyObject* param;

    bool operator==(const Row&) const = default;
  };
  using Rows = std::vector<Row>;

  /// The group whose parameters are being selected.
  struct OpenGroup {
    std::size_t position = Name::kWhole;
    std::int64_t least_compressed = 0;
    detail::GroupHandle usual = {}, small = {};  ///< The engine's groups for it.
  };

  struct Step {
    Call& call;
    const py::list& groups;
    StateFinder state;
    bool fitted;
    Part part;
    std::optional<StepOptions> shared = {};
    OpenGroup group = {};
    DType norm_dtype = DType::float32;
    std::size_t rows = 0;
    Rows dtensors = {};
  };

  const Schema& schema_for(py::handle values) const {
    if (rule_of_.is_none()) return schema_;
    return detail::schema_named(call_with(rule_of_, values).cast<std::string_view>());
  }

  /// Reads group `g`. Its shared options must be those of any group that was read before.
  Hyperparameters read(Call& call, const py::list& groups, std::size_t g,
                       std::optional<StepOptions>& shared) const {
    const py::dict values = groups[g];
    Hyperparameters group = schema_for(values).defaults();
    read_group(call, group, values, detail::group_label(g, groups.size()), OtherKeys::ignored);
    // A linear OneCycleLR is below zero one step past its end, which torch's optimizers accept.
    if (values.contains(initial_lr_key_)) group.allow_negative_lr();
    if (!shared) shared = read_shared(call.check(), py::dict(groups[0]));
    if (g == 0) return group;
    const StepOptions own = read_shared(call.check(), values);
    if (own.max_grad_norm != shared->max_grad_norm ||
        own.skip_nonfinite != shared->skip_nonfinite || own.seed != shared->seed) {
      call.check().fail({"groups", g},
                        "must have the same max_grad_norm, skip_nonfinite and seed as the first");
    }
    return group;
  }

  /// A DTensor's own part, or else the tensor itself.
  [[gnu::always_inline]] static py::handle local(Call& call, py::handle tensor) {
    const ArrayKind& kind = kind_of(tensor);
    return kind.is_dtensor() ? call.hold(kind.local_tensor.of(tensor)) : call.hold(tensor);
  }

  static py::handle as_real(Call& call, py::handle tensor) {
    return call.hold(call_with(helper("_shards", "as_real"), tensor));
  }

  /// False if its learning rate is on another GPU.
  bool open_group(Step& step, std::size_t g) {
    if (schema_.has_group_state) {  // All are open already.
      step.group = {g, 0, static_cast<detail::GroupHandle>(g)};
      return true;
    }
    Hyperparameters values = read(step.call, step.groups, g, step.shared);
    if (!is_in_reach(step.call, values.lr())) return false;
    const std::size_t label = detail::group_label(g, step.groups.size());
    step.group = {g, least_compressed(step.call.check(), step.groups[g]),
                  adapter_.engine.add_group(values, label)};
    if (step.group.least_compressed > 0)
      step.group.small = adapter_.engine.add_group(uncompressed(values), label);
    return true;
  }

  /// False unless each of its statistics is a float64 tensor on the step's device.
  bool open_with_state(Step& step, std::size_t g) {
    const py::dict values = step.groups[g];
    std::vector<Tensor> found(group_keys_.size());
    for (std::size_t k = 0; k < found.size(); ++k) {
      const py::handle value = PyDict_GetItemWithError(values.ptr(), group_keys_[k].ptr());
      if (!value || !kind_of(value).is_torch) return false;
      step.call.read(step.call.hold(value), Use::measure, {"groups", g}, found[k]);
      if (found[k].dtype != DType::float64 || found[k].device != step.call.device()) return false;
    }
    Hyperparameters group = read(step.call, step.groups, g, step.shared);
    if (!is_in_reach(step.call, group.lr())) return false;
    adapter_.engine.add_group(group, detail::group_label(g, step.groups.size()));
    for (std::size_t k = 0; k < found.size(); ++k)
      adapter_.engine.bind(adapter_.engine.group_state(g)[k], found[k]);
    return true;
  }

  /// A DTensor's gradient, spread as it is.
  static py::object aligned(Known& known, py::handle param, py::handle spec, py::object grad) {
    if (!kind_of(grad).is_dtensor()) return call_with(helper("_shards", "aligned_grad"), param);
    py::object own = kind_of(grad).spec.of(grad);
    if (own.is(spec) || (own.is(known.grad_spec) && spec.is(known.spec))) return grad;
    py::object result = call_with(helper("_shards", "aligned_grad"), param);
    known.grad_spec = result.is(grad) ? std::move(own) : py::object();
    return result;
  }

  /// False if the step cannot go on without help from Python.
  bool select(Step& step, std::size_t position, std::size_t group, py::handle param) {
    Call& call = step.call;
    const std::size_t row = step.rows++;
    py::object grad = is_switch(step.part) ? py::reinterpret_borrow<py::object>(param)
                                           : py::getattr(param, grad_key_);
    if (grad.is_none()) {
      adapter_.engine.select_idle(position);
      return true;
    }
    if (position >= known_.size()) known_.resize(position + 1);
    Known& known = known_[position];
    py::object spec;
    if (const ArrayKind& kind = kind_of(param); kind.is_dtensor()) {
      spec = kind.spec.of(param);
      grad = aligned(known, param, spec, std::move(grad));
      call.note_write(param, kind);
      step.dtensors.push_back({row, position, param.ptr()});
    }
    py::handle weight = spec ? local(call, param) : param;
    if (!known.fitted || known.is_complex)
      known.is_complex = param.attr("is_complex")().cast<bool>();
    if (known.is_complex) {
      weight = as_real(call, weight);
      grad = py::reinterpret_borrow<py::object>(as_real(call, grad.attr("resolve_conj")()));
    }
    ParameterRecord& record = adapter_.engine.record(position);
    adapter_.bind(call, record.weight, weight, Use::write, {"params", position});
    if (record.weight.layout->device != call.device()) return false;
    if (record.weight.layout->dtype == DType::float64) step.norm_dtype = DType::float64;
    adapter_.bind(call, record.grad, local(call, grad), Use::read, {"grads", position});
    if (step.group.position != group && !open_group(step, group)) return false;

    const auto whole_size = [&] {
      return spec ? param.attr("numel")().cast<std::int64_t>() : record.weight.layout->size();
    };
    const bool small =
        step.group.least_compressed > 0 && whole_size() < step.group.least_compressed;
    const bool new_slots =
        adapter_.engine.select(call.check(), position, small ? step.group.small : step.group.usual);
    if (new_slots) {
      known.fitted = false;
      known.keys.clear();
      for (const detail::StateSlot& slot : *record.slots) known.keys.push_back(torch_key(slot));
    }
    if (!known.fitted || !spec.is(known.spec)) {
      adapter_.set_shard(record, param);
      known.spec = std::move(spec);
      known.grad_spec = {};
      reduction_ = {};
    }
    known.fitted = known.fitted || step.fitted;
    return known.fitted && bind_state(step, position, param, record);
  }

  bool bind_state(Step& step, std::size_t position, py::handle param, ParameterRecord& record) {
    const py::handle own = step.state.find(param);
    if (!own || !PyDict_Check(own.ptr())) return false;
    Known& known = known_[position];
    const void* count_before = record.state[0].data;
    for (std::size_t k = 0; k < record.state.size(); ++k) {
      const detail::StateSlot& slot = (*record.slots)[k];
      const py::handle found = PyDict_GetItemWithError(own.ptr(), known.keys[k].ptr());
      if (!found || !kind_of(found).is_torch) return false;
      const py::handle tensor =
          known.is_complex ? as_real(step.call, found) : local(step.call, found);
      CachedTensor& cached = record.state[k];
      adapter_.bind(step.call, cached, tensor, Use::measure, {"params", position, slot.spec.name});
      if (cached.layout->dtype != slot.layout.dtype ||
          cached.layout->device != slot.layout.device ||
          (slot.is_offloaded && !detail::is_pinned(cached.view())))
        return false;
      if (k == 0 && cached.data != count_before)
        known.count_capsule = call_with(kind_of(tensor).library.attr("export"), tensor);
    }
    return true;
  }

  /// The `Reduction` of optimcore.torch._shards for this step, or None. It is kept while the same
  /// rows are spread in the same way.
  py::object reduction_for(const Step& step) {
    if (step.dtensors.empty()) return py::none();
    if (!reduction_ || step.dtensors != reduced_) {
      py::dict rows;
      for (const Row& own : step.dtensors) rows[py::int_(own.row)] = py::handle(own.param);
      reduction_ = call_with(helper("_shards", "reduction_of_rows"), rows);
      reduced_ = step.dtensors;
    }
    return reduction_;
  }

  /// It calls optimcore.torch._exchange.
  static detail::Exchange exchange_for(const Step& step) {
    return [&step](detail::Collective collective, std::span<const detail::Transfer> transfers) {
      const WithGil gil;
      py::list listed;
      for (const auto& [position, owner, axes, local, whole] : transfers) {
        const py::handle param = std::ranges::find(step.dtensors, position, &Row::position)->param;
        const auto ours = whole.data != nullptr ? std::optional(Buffer{{}, whole}) : std::nullopt;
        listed.append(py::make_tuple(param, owner, axes, Buffer{{}, local}, ours));
      }
      if (collective == detail::Collective::sum)
        return void(call_with(helper("_exchange", "add_up"), listed));
      call_with(helper("_exchange", "exchange"), listed, collective == detail::Collective::gather);
    };
  }

  const Schema& schema_;
  py::object rule_of_;
  py::handle params_key_ = interned("params"), grad_key_ = interned("grad"),
             initial_lr_key_ = interned("initial_lr");
  std::vector<py::handle> group_keys_;  ///< Of a group's statistics.
  EngineAdapter adapter_;
  std::vector<Known> known_;
  py::object reduction_;
  Rows reduced_;  ///< Only compared: the parameters may be gone.
};

}  // namespace

void bind_torch_optimizer(py::module_& module) {
  py::class_<TorchOptimizer>(module, "TorchOptimizer")
      .def(py::init<const std::string&, py::object>())
      .def("check", &TorchOptimizer::check)
      .def("check_weights", &TorchOptimizer::check_weights)
      .def("slots", &TorchOptimizer::slots)
      .def("step", &TorchOptimizer::step)
      .def("mark_unfitted", &TorchOptimizer::mark_unfitted)
      .def("statistics", &TorchOptimizer::statistics);
}

}  // namespace optimcore::bindings
