// The engine behind optimcore.torch. It owns nothing but what makes a repeated step cheap: torch's
// own groups and state are read afresh each time, as users and libraries change them at will.
#include <pybind11/stl.h>

#include "bindings/python/bind.h"
#include "bindings/python/rereader.h"
#include "bindings/python/rule_binding.h"
#include "bindings/python/values.h"

namespace optimcore::bindings {
namespace {

using detail::SlotKind;

/// Finds each parameter's state. Hashing a tensor runs Python code, so the dict is walked instead
/// for as long as its order is that of the parameters.
class StateFinder {
 public:
  explicit StateFinder(const py::dict& state) : state_(state) {}

  py::handle find(py::handle param) {
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    Py_ssize_t next = position_;
    if (PyDict_Next(state_.ptr(), &next, &key, &value) != 0 && key == param.ptr()) {
      position_ = next;
      return value;
    }
    return PyDict_GetItem(state_.ptr(), param.ptr());
  }

 private:
  const py::dict& state_;
  Py_ssize_t position_ = 0;
};

class Stepper {
 public:
  explicit Stepper(const std::string& rule) : rule_(RuleBinding::named(rule)) {}

  void check(const py::list& groups) {
    Call call(rule_->name());
    read_groups(call, groups);
    for (std::size_t g = 0; g < groups.size(); ++g) {
      Call own(rule_->name());  // Each group's learning rate may be on a device of its own.
      rule_->check(own.check(), g, label(g, groups));
    }
  }

  /// The key, shape, strides and dtype of each piece of state that a plain tensor needs.
  py::list slots(const py::dict& group, py::handle param, std::size_t position) {
    Call call(rule_->name());
    read_groups(call, py::list(py::make_tuple(group)));
    Parameter blank;
    call.read(param, Use::measure, {"params", position}, blank.value);
    call.check().floating({"params", position}, blank.value);
    py::list found;
    const StateSpec spec = rule_->needs(0).for_weight(blank.value.dtype);
    detail::each_slot(spec, blank, [&](const auto& slot, auto& /*place*/, SlotKind kind) {
      if (!slot) return;
      const Tensor layout = detail::slot_layout(blank.value, *slot, kind);
      found.append(py::make_tuple(key(*slot), to_tuple(layout.shape), strides_in_elements(layout),
                                  static_cast<int>(slot->dtype)));
    });
    return found;
  }

  /// Returns the norm and whether the step was skipped. Without `grads` it takes each parameter's
  /// own, and answers None, having done nothing, unless all is ready and on one device.
  py::object step(const py::list& groups, const py::dict& state, const py::object& grads,
                  const py::object& grad_scale, const py::object& grad_norm,
                  const py::object& skip_if, const py::object& reduce) {
    Call call(rule_->name(), {}, &workspace_);
    rereader_.begin();
    if (!list_parameters(call, groups, grads)) return py::none();
    StepOptions options = read_groups(call, groups);
    if (!read_state(call, state, groups.size(), grads.is_none())) return py::none();

    if (!grad_scale.is_none()) options.grad_scale = read_scalar(call, grad_scale, {"grad_scale"});
    if (!grad_norm.is_none()) options.grad_norm = read_scalar(call, grad_norm, {"grad_norm"});
    if (!skip_if.is_none()) options.skip_if = read_scalar(call, skip_if, {"found_inf"});
    call.reduce_with(reduce);
    return rereader_.finish(workspace_,
                            [&] { return answers_.step(call, *rule_, params_, options); });
  }

 private:
  static std::size_t label(std::size_t group, const py::list& groups) {
    return groups.size() > 1 ? group : Name::kWhole;
  }

  StepOptions read_groups(Call& call, const py::list& groups) {
    rule_->reset(call, groups.size(), {});
    StepOptions shared;
    for (std::size_t g = 0; g < groups.size(); ++g) {
      const py::dict group = groups[g];
      rule_->read(call, g, group, label(g, groups), RuleBinding::Others::ignored);
      const StepOptions own = read_shared(call.check(), group);
      if (g == 0) shared = own;
      if (own.max_grad_norm == shared.max_grad_norm &&
          own.skip_nonfinite == shared.skip_nonfinite && own.seed == shared.seed)
        continue;
      call.check().fail({"groups", g},
                        "must have the same max_grad_norm, skip_nonfinite and seed as the first");
    }
    return shared;
  }

  /// A DTensor's own part. The adapter has seen to the placements.
  static py::handle local(Call& call, py::handle tensor) {
    return kind_of(tensor).unwrap ? call.hold(py::getattr(tensor, "_local_tensor"))
                                  : call.hold(tensor);
  }

  bool list_parameters(Call& call, const py::list& groups, const py::object& grads) {
    static const py::handle kParams = interned("params");
    static const py::handle kGrad = interned("grad");
    call.expect(6 * owners_.size());
    owners_.clear();
    for (std::size_t g = 0; g < groups.size(); ++g) {
      for (const py::handle owner : py::list(groups[g][kParams])) {
        const std::size_t i = owners_.size();
        owners_.push_back(call.hold(owner));
        if (params_.size() == i) params_.emplace_back();
        Parameter& param = params_[i];
        param.group = g;
        const py::object grad = grads.is_none() ? py::getattr(owner, kGrad) : py::list(grads)[i];
        if (grad.is_none()) {
          param.grad.reset();
          continue;
        }
        if (grads.is_none() && kind_of(owner).unwrap) return false;
        rereader_.read(call, grads.is_none() ? owner : local(call, owner), Use::write,
                       {"params", i}, param.value);
        if (param.value.device != call.device()) return false;
        if (!detail::is_floating(param.value.dtype))
          call.check().floating({"params", i}, param.value);
        rereader_.read(call, local(call, grad), Use::read, {"grads", i},
                       param.grad ? *param.grad : param.grad.emplace());
      }
      rereader_.note(std::ssize(owners_));
    }
    params_.resize(owners_.size());
    counts_.resize(owners_.size());
    return std::ranges::any_of(params_,
                               [](const Parameter& param) { return param.grad.has_value(); });
  }

  bool read_state(Call& call, const py::dict& state, std::size_t groups, bool may_decline) {
    std::vector<detail::Needs> needs(groups);
    for (std::size_t g = 0; g < groups; ++g) needs[g] = rule_->needs(g);
    const Tensor nothing = detail::layout_of(DType::float32, {0}, call.device());
    StateFinder finder(state);
    StateSpec spec;
    std::pair specified(groups, DType::float32);
    bool ready = true;
    for (std::size_t i = 0; i < params_.size() && ready; ++i) {
      Parameter& param = params_[i];
      if (!param.grad) {
        param.value = nothing;
        continue;
      }
      const py::handle own = finder.find(owners_[i]);
      if (!own || !PyDict_Check(own.ptr())) return false;
      const auto read = [&](Slot slot, Tensor& out) {
        const py::handle found = PyDict_GetItemWithError(own.ptr(), key(slot).ptr());
        if (found && kind_of(found).is_torch) {
          rereader_.read(call, local(call, found), Use::measure, {"params", i, slot.name}, out);
          if (out.dtype == slot.dtype && out.device == call.device()) return;
        }
        if (!may_decline)
          call.check().fail({"params", i, slot.name}, "is missing, or of another dtype or device");
        ready = false;
      };
      Tensor& count = counts_[i].view;
      const void* before = count.data;
      read({"step", DType::int64}, count);
      if (ready && count.shape.size() != 0) call.check().shape({"params", i, "step"}, count, {});
      if (ready && count.data != before) counts_[i].hold(PyDict_GetItemString(own.ptr(), "step"));
      param.step = static_cast<std::int64_t*>(count.data);
      if (const std::pair now(param.group, param.value.dtype); now != specified) {
        specified = now;
        spec = needs[param.group].for_weight(param.value.dtype);
      }
      detail::each_slot(spec, param, [&](const auto& slot, auto& place, SlotKind kind) {
        if (!slot) return;  // The core ignores what an earlier step left there.
        read(*slot, place ? *place : place.emplace());
        if (ready && kind == SlotKind::scales)
          trim_scales(*place, detail::slot_layout(param.value, *slot, kind));
      });
    }
    return ready;
  }

  /// The scales of a shard are padded to the size of the largest shard's.
  static void trim_scales(Tensor& scales, Tensor wanted) {
    if (scales.shape.size() < 2 || !detail::is_row_major(scales) || scales.size() < wanted.size())
      return;
    wanted.data = scales.data;
    scales = std::move(wanted);
  }

  /// int8 moments get keys of their own, or torch's optimizers would take codes for values.
  py::handle key(Slot slot) {
    const bool coded = slot.dtype == DType::int8;
    for (const Key& known : keys_) {
      if (known.name == slot.name && known.coded == coded) return known.text;
    }
    return keys_
        .emplace_back(Key{slot.name, coded,
                          interned((std::string(slot.name) + (coded ? "_int8" : "")).c_str())})
        .text;
  }

  struct Count {
    /// torch is slow to export a tensor that only Python refers to. Moments are not held like this,
    /// as their memory must be freed when a user drops them.
    void hold(py::handle tensor) { capsule = kind_of(tensor).library.attr("export")(tensor); }

    Tensor view;
    py::object capsule;
  };

  struct Key {
    const char* name;
    bool coded;
    py::handle text;
  };

  std::unique_ptr<RuleBinding> rule_;
  std::vector<Key> keys_;
  std::vector<py::handle> owners_;  ///< Held by the call.
  std::vector<Parameter> params_;
  std::vector<Count> counts_;
  Rereader rereader_;
  StepAnswers answers_;
  Workspace workspace_;
};

}  // namespace

void bind_stepper(py::module_& module) {
  py::class_<Stepper>(module, "Stepper")
      .def(py::init<const std::string&>())
      .def("check", &Stepper::check)
      .def("slots", &Stepper::slots)
      .def("step", &Stepper::step);
}

}  // namespace optimcore::bindings
