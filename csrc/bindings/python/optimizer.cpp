// The engine behind the Python optimizers. Their lock makes sure that one thread at a time is here.
#include <pybind11/stl.h>

#include "bindings/python/bind.h"
#include "bindings/python/rereader.h"
#include "bindings/python/rule_binding.h"
#include "bindings/python/state.h"
#include "bindings/python/values.h"
#include "core/backend.h"

namespace optimcore::bindings {
namespace {

class Engine {
 public:
  explicit Engine(const std::string& rule)
      : rule_(RuleBinding::named(rule)), grads_label_(rule + ": grads") {}

  /// Takes on `tree`, whose leaves start with the present ones, and gives the new leaves state.
  /// `groups` starts with the present groups; `membership` is for the new leaves.
  void extend(std::shared_ptr<Tree> tree, const std::vector<std::size_t>& membership,
              const py::list& groups) {
    Call call(rule_->name(), paths_in(tree.get()));
    const Leaves& leaves = tree->leaves();
    const std::size_t first = params_.size();
    std::vector<Parameter> params = params_;
    params.resize(leaves.size());
    for (std::size_t i = 0; i < leaves.size(); ++i) {
      call.read(leaves[i], Use::write, {"params", i}, params[i].value);
    }
    detail::check_weights(call.check(), params);
    check_device(call);
    call.forget_writes();

    std::vector<detail::Needs> needs = needs_;
    for (std::size_t g = needs.size(); g < groups.size(); ++g) {
      needs.push_back(checked_needs(call, groups[g], groups.size() > 1 ? g : Name::kWhole));
    }
    std::vector<StateSpec> specs;
    std::vector<DType> dtypes = dtypes_;
    for (std::size_t i = first; i < params.size(); ++i) {
      params[i].group = membership.at(i - first);
      specs.push_back(needs.at(params[i].group).for_weight(params[i].value.dtype));
      dtypes.push_back(params[i].value.dtype);
    }
    state_.extend(call, std::span(params).subspan(first), specs, first);
    rereader_.forget();
    params_ = std::move(params);
    needs_ = std::move(needs);
    dtypes_ = std::move(dtypes);
    tree_ = std::move(tree);
    device_ = call.device();
  }

  /// Refuses hyperparameters that are invalid, or need state that group `group` does not have.
  void check_group(const py::dict& values, std::size_t group) {
    Call call(rule_->name(), paths_in(tree_.get()));
    anchor(call);
    const detail::Needs now = checked_needs(call, values, needs_.size() > 1 ? group : Name::kWhole);
    const detail::Needs& made = needs_.at(group);
    const char* missing = now.storage.ema_decay && !made.storage.ema_decay ? "ema" : nullptr;
    for (int k = 0; k < kMaxMoments; ++k) {
      if (now.moments[k] != nullptr && made.moments[k] == nullptr) missing = now.moments[k];
    }
    if (missing == nullptr) return;
    call.check().fail({"that value"}, std::string("needs the state '") + missing +
                                          "', which was not created: make a new optimizer");
  }

  void check_shared(const py::dict& values) const {
    Call call(rule_->name());
    read_shared(call.check(), values);
  }

  /// Each of `groups` is a list of dicts that override `defaults`, later ones first in rank.
  py::tuple step(const py::object& grads, const py::dict& defaults, const py::list& groups,
                 const py::dict& shared, const py::object& grad_scale,
                 const py::object& grad_norm) {
    Call call(rule_->name(), paths_in(tree_.get()), &workspace_);
    const Leaves leaves = tree_->match(grads, grads_label_);
    read_tensors(call, leaves);
    rule_->reset(call, groups.size(), defaults);
    for (std::size_t g = 0; g < groups.size(); ++g) {
      for (const py::handle values : py::list(groups[g]))
        rule_->read(call, g, values, g, RuleBinding::Others::refused);
    }

    StepOptions options = read_shared(call.check(), shared);
    if (!grad_scale.is_none()) options.grad_scale = read_scalar(call, grad_scale, {"grad_scale"});
    if (!grad_norm.is_none()) options.grad_norm = read_scalar(call, grad_norm, {"grad_norm"});
    if (rule_->takes_norms()) call.require_whole("use optimcore.torch");
    if ((options.max_grad_norm || options.skip_nonfinite) && !options.grad_norm)
      call.require_whole("pass the whole norm as grad_norm");
    options.step_count = state_.step_count();
    return rereader_.finish(workspace_,
                            [&] { return answers_.step(call, *rule_, params_, options); });
  }

  py::object averages() const {
    Call call(rule_->name(), paths_in(tree_.get()));
    anchor(call);
    const Leaves leaves = state_.averages(call);
    return std::ranges::all_of(leaves, &py::object::is_none) ? py::none() : tree_->rebuild(leaves);
  }

  py::object step_count() const {
    Call call(rule_->name(), paths_in(tree_.get()));
    anchor(call);
    const Result count = call.empty(DType::int64);
    call.run([&](const Context& context) {
      detail::Backend(device_, context)
          .copy(count.tensor.data, state_.step_count(), sizeof(std::int64_t));
    });
    return call.deliver(count);
  }

  void reset() {
    Call call(rule_->name(), paths_in(tree_.get()));
    anchor(call);
    rereader_.forget();
    for (std::size_t i = 0; i < params_.size(); ++i) {
      if (!params_[i].ema) continue;
      call.read(tree_->leaves()[i], Use::read, {"params", i}, params_[i].value);
      call.check().like({"params", i}, params_[i].value, params_[i].ema->shape, dtypes_[i]);
    }
    state_.clear(call, params_);
  }

  std::vector<std::string> state_names() const {
    std::vector<std::string> names;
    for (const State::Entry& entry : state_.entries()) {
      const bool own = entry.param == Name::kWhole;
      names.push_back(own ? entry.name : "params" + tree_->path(entry.param) + "." + entry.name);
    }
    return names;
  }

  py::list blank_copies() const { return state_.blank_copies(); }

  void transfer(const py::list& copies, bool to_host) const {
    Call call(rule_->name(), paths_in(tree_.get()));
    anchor(call);
    state_.transfer(call, copies, to_host);
  }

 private:
  detail::Needs checked_needs(Call& call, py::handle values, std::size_t label) {
    rule_->reset(call, 1, {});
    rule_->read(call, 0, values, label, RuleBinding::Others::refused);
    rule_->check(call.check(), 0, label);
    return rule_->needs(0);
  }

  /// Pointers are read afresh at every step: a tensor's memory can be swapped under it.
  void read_tensors(Call& call, const Leaves& grads) {
    rereader_.begin();
    for (std::size_t i = 0; i < params_.size(); ++i) {
      Parameter& param = params_[i];
      const bool steps = !grads[i].is_none();
      if (steps || i == 0) {
        rereader_.read(call, tree_->leaves()[i], steps ? Use::write : Use::measure, {"params", i},
                       param.value);
      }
      if (!steps) {
        param.grad.reset();
        continue;
      }
      if (param.value.dtype != dtypes_[i]) {
        call.check().fail<TypeError>({"params", i}, "must still be " + detail::to_text(dtypes_[i]) +
                                                        ", got " +
                                                        detail::to_text(param.value.dtype));
      }
      rereader_.read(call, grads[i], Use::read, {"grads", i},
                     param.grad ? *param.grad : param.grad.emplace());
    }
    check_device(call);
  }

  /// Puts a call that reads no other array in the parameters' library, device and stream.
  void anchor(Call& call) const {
    Tensor first;
    call.read(tree_->leaves()[0], Use::measure, {"params", 0}, first);
    call.check().valid({"params", 0}, first);
    check_device(call);
  }

  void check_device(Call& call) const {
    if (!tree_ || call.device() == device_) return;
    call.check().fail({"params", 0}, "must be on " + detail::to_text(device_) +
                                         " with its state, got " + detail::to_text(call.device()));
  }

  std::unique_ptr<RuleBinding> rule_;
  std::string grads_label_;
  std::shared_ptr<Tree> tree_;
  Device device_;
  std::vector<Parameter> params_;
  std::vector<DType> dtypes_;         ///< What each parameter's state was made for.
  std::vector<detail::Needs> needs_;  ///< What each group was given.
  State state_;
  Rereader rereader_;
  StepAnswers answers_;
  Workspace workspace_;
};

}  // namespace

void bind_optimizer(py::module_& module) {
  py::class_<Tree, std::shared_ptr<Tree>>(module, "Tree")
      .def(py::init<py::handle, std::string, py::handle>())
      .def("leaves", &Tree::leaves)
      .def("unwrapped", [](const Tree& tree) { return tree.rebuild(tree.leaves()); })
      .def("wrapped", [](const Tree& tree) {
        py::list found;
        for (const auto& [wrapper, begin, end] : tree.wrapped()) {
          found.append(py::make_tuple(wrapper, begin, end));
        }
        return found;
      });

  py::class_<Engine>(module, "Engine")
      .def(py::init<const std::string&>())
      .def("extend", &Engine::extend)
      .def("check_group", &Engine::check_group)
      .def("check_shared", &Engine::check_shared)
      .def("averages", &Engine::averages)
      .def("step", &Engine::step)
      .def("step_count", &Engine::step_count)
      .def("reset", &Engine::reset)
      .def("state_names", &Engine::state_names)
      .def("blank_copies", &Engine::blank_copies)
      .def("transfer", &Engine::transfer);
}

}  // namespace optimcore::bindings
