// The adapter behind optimcore.accel. It steps the state that another library's optimizer has made,
// where that lies and as it is stored. It never makes or converts state: it declines the step.
#include "bindings/python/bind.h"
#include "bindings/python/engine_adapter.h"
#include "bindings/python/stock_scalars.h"
#include "bindings/python/torch_tensors.h"
#include "bindings/python/values.h"
#include "optim/state/encodings/block_dynamic.h"

namespace optimcore::bindings {
namespace {

using detail::Role;
using detail::StateFormat;

/// Why a step is left to the stock code, in words for the user. Null if nothing speaks against it.
using Reason = const char*;
constexpr Reason kLacksState = "the step has state to make";
constexpr Reason kUnknownState =
    "its state has a dtype (such as float16), a shape or a device that we have no kernel for";

/// A group has a word for each of its statistics, and a parameter for its count and one statistic.
constexpr std::size_t kGroupWords = 8, kParameterWords = 2;

Hyperparameters rounded(Hyperparameters group, WeightUpdate how) {
  group.visit(*group.schema().field("weight_update"), [&]<class T>(T&& value) {
    if constexpr (std::is_same_v<T, std::uint8_t&>) value = static_cast<std::uint8_t>(how);
  });
  return group;
}

class StockOptimizer : public EngineAdapter {
 public:
  /// `keys` has, for each slot that the library names otherwise, its key: a string, a string and an
  /// index along the first axis, or None for a count that it lacks. With `like_weight`, state has
  /// its weight's dtype. `is_usual_table(table, signed)` is None unless the library is
  /// bitsandbytes. `placement_of` gives a DTensor's `Placement`.
  StockOptimizer(py::dict keys, bool like_weight, py::object is_usual_table,
                 py::object placement_of)
      : keys_(std::move(keys)),
        format_(like_weight ? StateFormat::like_weight : StateFormat::by_options),
        is_usual_table_(std::move(is_usual_table)),
        placement_of_(std::move(placement_of)) {}

  /// Each of `groups` has a rule's name, its options, the library's own group, and a count for all
  /// its parameters or None. Returns None, or else the reason for having changed nothing. A
  /// TypeError or a ValueError also leaves all as it was.
  py::object step(const py::list& groups, const py::dict& state, const py::object& words,
                  const py::object& grad_scale, const py::object& found_inf,
                  std::optional<double> max_grad_norm, bool marks_writes, bool is_captured) {
    Call call("the step", {}, &workspace);
    call.expect(known_.size());
    Step step{call, groups, StateDict(state), {call, words}};
    if (const Reason reason = select_all(step)) return py::str(reason);
    if (has_new_counts_ && step.scalars.any_shared()) return py::str("parameters share a count");
    has_new_counts_ = false;
    if (is_captured && step.scalars.any_by_value())
      return py::str("a CUDA graph is being captured, and its count of steps is on the host");

    StepOptions options;
    options.max_grad_norm = max_grad_norm;
    if (!grad_scale.is_none()) options.grad_scale = read_scalar(call, grad_scale, {"grad_scale"});
    if (!found_inf.is_none()) options.skip_if = read_scalar(call, found_inf, {"found_inf"});
    if (!marks_writes) call.forget_writes();
    call.run([&](const Context& context) {
      // The engine's workspace holds its tables between steps, and has no room for others.
      Context own = context;
      own.workspace = &scalar_workspace_;
      step.scalars.around(own, options.skip_if.has_value(),
                          [&] { engine.step(call.check(), options, context); });
      if (!step.is_paged || is_captured) return;
      // Under WSL2 the host must not touch managed memory while any kernel runs, on any stream.
      const detail::Backend backend(call.device(), context);
      backend.on_cuda([](auto /*stream*/) { detail::cuda::synchronize_device(); });
    });
    step.scalars.write_back();
    return py::none();
  }

 private:
  /// Where the library keeps a slot.
  struct Source {
    py::handle key;  ///< Null if nowhere.
    int part = -1;
    /// torch is slow to export a tensor that only Python refers to, so this holds a small one.
    /// Moments are not held, as their memory must be freed when a user drops them.
    py::object capsule;
    PyObject* held = nullptr;  ///< Only compared.
  };

  /// What is kept about each position beside the engine's record.
  struct Known {
    std::vector<Source> sources;       ///< For each slot.
    py::object spec, grad_spec;        ///< Of a DTensor, and one that is sharded alike.
    std::array<py::object, 2> tables;  ///< bitsandbytes' `qmap1` and `qmap2`, once checked.
  };

  struct Step {
    Call& call;
    const py::list& groups;
    StateDict state;
    StockScalars scalars;
    bool is_paged = false;
  };

  /// The group whose parameters are being selected.
  struct OpenGroup {
    const Schema& schema;
    py::handle options, count;
    /// The engine's groups for it, by whether state is coded and whether the weight is float16.
    std::array<std::array<std::optional<detail::GroupHandle>, 2>, 2> handles = {};
    std::optional<bool> needs_whole_tensors = {};
  };

  bool is_bitsandbytes() const { return !is_usual_table_.is_none(); }

  static py::handle item(py::handle dict, py::handle key) {
    PyObject* found = dict ? PyDict_GetItemWithError(dict.ptr(), key.ptr()) : nullptr;
    return found != Py_None ? found : nullptr;
  }

  Reason select_all(Step& step) {
    engine.begin();
    std::size_t position = 0;
    for (std::size_t g = 0; g < step.groups.size(); ++g) {
      const auto given = step.groups[g].cast<py::tuple>();
      const py::list params = given[2][params_key_];
      OpenGroup group{detail::schema_named(given[0].cast<std::string_view>()), given[1], given[3]};
      if (group.schema.has_group_state) {
        if (const Reason reason = open_with_state(step, group, g, given[2])) return reason;
      }
      for (const py::handle param : params) {
        if (const Reason reason = select(step, group, position++, step.call.hold(param)))
          return reason;
      }
    }
    return nullptr;
  }

  detail::GroupHandle handle_for(Step& step, OpenGroup& group, bool is_coded, bool is_half) {
    std::optional<detail::GroupHandle>& handle = group.handles.at(is_coded).at(is_half);
    if (!handle) {
      const Hyperparameters values = read_group(step.call, group.schema.defaults(), group.options);
      handle = engine.add_group(
          rounded(values, is_half ? WeightUpdate::nearest : WeightUpdate::stochastic), Name::kWhole,
          is_coded ? StateFormat::block_dynamic : format_);
    }
    return *handle;
  }

  static bool needs_whole_tensors(Step& step, OpenGroup& group) {
    if (!group.needs_whole_tensors)
      group.needs_whole_tensors =
          read_group(step.call, group.schema.defaults(), group.options).needs_whole_tensors();
    return *group.needs_whole_tensors;
  }

  /// The engine wants exactly one group for each of the library's.
  Reason open_with_state(Step& step, OpenGroup& group, std::size_t g, py::handle own) {
    group.handles[0][1] = handle_for(step, group, false, false);
    if (group_keys_.empty()) {
      const detail::StateDeclaration declared = group.schema.defaults().declaration();
      for (const detail::SlotSpec& spec : declared.group_statistics)
        group_keys_.push_back(interned(spec.name));
    }
    for (std::size_t k = 0; k < group_keys_.size(); ++k) {
      const py::handle value = item(own, group_keys_[k]);
      if (!value) return kLacksState;
      const std::size_t word = g * kGroupWords + k;
      bind_word(step, engine.group_state(g)[k], word, DType::float64);
      if (!step.scalars.add(word, false, value, own, group_keys_[k])) return kUnknownState;
    }
    return nullptr;
  }

  void bind_word(Step& step, CachedTensor& cached, std::size_t word, DType dtype) {
    void* address = step.scalars.address_of(word);
    if (cached.layout != nullptr) return engine.move(cached, address);
    engine.bind(cached, view(address, dtype, {}, step.call.device()));
  }

  Reason select(Step& step, OpenGroup& group, std::size_t position, py::handle param) {
    Call& call = step.call;
    py::handle grad = call.hold(py::getattr(param, grad_key_));
    if (grad.is_none()) return nullptr;
    if (position >= known_.size()) known_.resize(position + 1);
    Known& known = known_[position];
    const ArrayKind& kind = kind_of(param);
    const py::object spec = kind.is_dtensor() ? kind.spec.of(param) : py::object();
    if (spec) {
      if (needs_whole_tensors(step, group) || group.schema.needs_all_tensors || is_bitsandbytes())
        return "its parameters are DTensors, and its rule is not element-wise";
      if (!spec.is(known.spec)) known.grad_spec = {};
      if (!is_aligned(spec, grad, known.grad_spec))
        return "a gradient is not sharded as its parameter is";
      call.note_write(param, kind);
      grad = local(call, grad);
    }
    if (kind.has_torch_function) return "a parameter has a __torch_function__ of its own";
    const py::handle weight = spec ? local(call, param) : param;
    ParameterRecord& record = engine.record(position);
    bind(call, record.weight, weight, Use::write, {"params", position});
    const Tensor& layout = *record.weight.layout;
    if (layout.device != call.device()) return "its parameters are on several devices";
    if (!rebind_torch(call, record.grad, grad, Use::read)) {
      if (!grad.attr("layout").is(weight.attr("layout"))) return "a gradient is sparse";
      read_and_bind(call, record.grad, grad, Use::read, {"grads", position});
    }
    if (record.grad.layout->dtype != layout.dtype) return "a gradient's dtype is not its weight's";

    const py::handle state = step.state.of(param);
    const bool is_coded = is_bitsandbytes() && item(state, table_keys_[0]);
    // bitsandbytes' own step gives such a weight new, contiguous memory.
    if (is_bitsandbytes() && !detail::is_row_major(layout)) return kLacksState;
    if (is_coded && !has_usual_tables(known, state)) return "its qmap is not the usual one";
    const bool is_half = layout.dtype == DType::float16;
    const bool is_new =
        engine.select(call.check(), position, handle_for(step, group, is_coded, is_half));
    if (is_new) find_sources(known, *record.slots);
    if (is_new || !spec.is(known.spec))
      set_placement(record, spec ? call_with(placement_of_, param) : py::none());
    known.spec = spec;
    return bind_state(step, group, position, state);
  }

  bool has_usual_tables(Known& known, py::handle state) {
    for (std::size_t k = 0; k < known.tables.size(); ++k) {
      const py::handle table = item(state, table_keys_[k]);
      if (!table || table.is(known.tables[k])) continue;
      if (!call_with(is_usual_table_, table, k == 0).cast<bool>()) return false;
      known.tables[k] = py::reinterpret_borrow<py::object>(table);
    }
    return true;
  }

  void find_sources(Known& known, const detail::Slots& slots) const {
    known.sources.clear();
    for (const detail::StateSlot& slot : slots) {
      Source& source = known.sources.emplace_back();
      const py::str name(slot.spec.name);
      py::object key = keys_.contains(name) ? py::object(keys_[name]) : py::object(name);
      if (py::isinstance<py::tuple>(key))
        std::tie(key, source.part) = key.cast<std::pair<py::object, int>>();
      if (!key.is_none()) source.key = interned(key.cast<std::string>().c_str());
    }
  }

  void hold_if_small(Source& source, const detail::StateSlot& slot, py::handle found) {
    constexpr std::int64_t kMostElements = 1 << 14;
    const ArrayKind& kind = kind_of(found);
    const bool holds = kind.exchange != nullptr && slot.role != Role::moment &&
                       slot.layout.size() <= kMostElements;
    source.capsule = holds ? call_with(kind.library.attr("export"), found) : py::object();
    source.held = found.ptr();
    has_new_counts_ = has_new_counts_ || (kind.is_torch && slot.role == Role::count);
  }

  Reason bind_state(Step& step, const OpenGroup& group, std::size_t position, py::handle state) {
    ParameterRecord& record = engine.record(position);
    const std::size_t first_word = step.groups.size() * kGroupWords + position * kParameterWords;
    for (std::size_t k = 0; k < record.state.size(); ++k) {
      const detail::StateSlot& slot = (*record.slots)[k];
      Source& source = known_[position].sources[k];
      const py::handle found = source.key ? item(state, source.key) : py::handle();
      if (source.key && !found) return kLacksState;
      if (found.ptr() != source.held) hold_if_small(source, slot, found);
      const bool is_count = slot.role == Role::count;
      // At a count of 0 our rule would fill this slot in, where the library has already done so.
      if ((slot.spec.from_first_step || slot.spec.may_be_absent) &&
          step.scalars.is_zero(first_word))
        return kLacksState;
      if (is_count || slot.spec.shape == detail::scalar_shape) {
        const std::size_t word = first_word + (is_count ? 0 : 1);
        bind_word(step, record.state[k], word, slot.layout.dtype);
        if (found && !step.scalars.add(word, is_count, found, state, source.key))
          return kUnknownState;
        if (!found && !group.count.is_none())
          step.scalars.add(word, true, group.count.cast<double>());
        continue;
      }
      if (!kind_of(found).is_torch) return kUnknownState;
      const py::handle tensor = local(step.call, found);
      CachedTensor& cached = record.state[k];
      // A tensor that already has the layout that was last bound needs no new view.
      if (source.part < 0 && slot.role != Role::statistic &&
          rebind_torch(step.call, cached, tensor, Use::measure))
        continue;
      if (!bind_tensor(step, slot, source, tensor, cached)) return kUnknownState;
    }
    return nullptr;
  }

  bool bind_tensor(Step& step, const detail::StateSlot& slot, const Source& source,
                   py::handle given, CachedTensor& cached) {
    Tensor tensor;
    step.call.read(given, Use::measure, {slot.spec.name}, tensor);
    if (slot.spec.may_be_absent && tensor.shape.size() == 0) {
      engine.unbind(cached);
      return true;
    }
    const bool is_on_gpu = step.call.device().is_cuda();
    // Paged state is CUDA's managed memory, inside a tensor that says that it is on the CPU.
    if (is_bitsandbytes() && is_on_gpu && !tensor.device.is_cuda() &&
        py::getattr(given, paged_key_, py::none()).ptr() == Py_True) {
      tensor.device = step.call.device();
      step.is_paged = true;
    }
    if (source.part >= 0) {
      if (tensor.shape.size() == 0 || tensor.shape[0] <= source.part) return false;
      tensor.data = static_cast<char*>(tensor.data) + source.part * tensor.strides[0];
      tensor = detail::one_example(tensor);
    }
    // A statistic may lack axes or be flat, and bitsandbytes' CUDA kernels ignore strides.
    const bool is_reshaped = slot.role == Role::statistic && tensor.shape != slot.layout.shape
                                 ? detail::is_row_major(tensor)
                                 : is_bitsandbytes() && is_on_gpu &&
                                       !detail::is_row_major(tensor) &&
                                       detail::AxisOrder(tensor).is_contiguous(tensor);
    if (is_reshaped && tensor.size() == slot.layout.size())
      tensor = view(tensor.data, tensor.dtype, slot.layout.shape, tensor.device);
    if (tensor.dtype != slot.layout.dtype || tensor.device != slot.layout.device ||
        tensor.shape != slot.layout.shape)
      return false;
    engine.bind(cached, tensor);
    return true;
  }

  py::dict keys_;
  StateFormat format_;
  py::object is_usual_table_, placement_of_;
  py::handle params_key_ = interned("params"), grad_key_ = interned("grad"),
             paged_key_ = interned("is_paged");
  std::array<py::handle, 2> table_keys_ = {interned("qmap1"), interned("qmap2")};
  std::vector<py::handle> group_keys_;  ///< Of a group's statistics.
  std::vector<Known> known_;
  Workspace scalar_workspace_;
  bool has_new_counts_ = false;  ///< Whether any count is in a tensor that was not checked yet.
};

}  // namespace

void bind_stock_optimizer(py::module_& module) {
  py::class_<StockOptimizer, EngineAdapter> adapter(module, "StockOptimizer");
  adapter.def(py::init<py::dict, bool, py::object, py::object>())
      .def("step", &StockOptimizer::step);
  adapter.attr("lacks_state") = kLacksState;
  adapter.attr("group_words") = kGroupWords;
  adapter.attr("parameter_words") = kParameterWords;
  module.def("dynamic_table", [](bool is_signed) {
    const detail::DynamicTables& tables = detail::dynamic_tables();
    return std::bit_cast<std::array<float, 256>>(is_signed ? tables.with_sign.values
                                                           : tables.without_sign.values);
  });
}

}  // namespace optimcore::bindings
