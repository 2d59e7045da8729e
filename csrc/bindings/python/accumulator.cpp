// The sums behind GradAccumulator. Its lock makes sure that one thread at a time is here.
#include "bindings/python/bind.h"
#include "bindings/python/call.h"
#include "bindings/python/values.h"
#include "core/executor.h"
#include "core/layout.h"
#include "grad/total_weight.h"
#include "optimcore/batches.h"

namespace optimcore::bindings {
namespace {

constexpr const char* kName = "GradAccumulator";

class Accumulator {
 public:
  explicit Accumulator(std::shared_ptr<Tree> tree) : tree_(std::move(tree)) {
    Call call(kName, paths_in(tree_.get()));
    const Leaves& leaves = tree_->leaves();
    if (leaves.empty()) call.check().fail({"params"}, "must hold at least one array");
    std::vector<Tensor> params(leaves.size());
    for (std::size_t i = 0; i < leaves.size(); ++i) {
      call.read(leaves[i], Use::measure, {"params", i}, params[i]);
      call.check().floating({"params", i}, params[i]);
    }
    call.require_whole("pass its local tensor");
    for (const Tensor& param : params) {
      const Result sum = call.empty(detail::dense_like(param, detail::compute_dtype(param.dtype)));
      owners_.push_back(sum.array);
      sums_.push_back(sum.tensor);
    }
    total_ = call.empty(DType::float64, {2});
    reset();
  }

  void add(const py::object& root, const py::object& weight) {
    const Tree::Present present = tree_->match(root, std::string(kName) + ".add: grads");
    const auto path = [&](std::size_t i) { return tree_->path(present.at(i).first); };
    Call call(kName, path, &workspace_);
    std::vector<Tensor> grads(present.size()), sums(present.size());
    anchor(call);
    for (std::size_t i = 0; i < present.size(); ++i) {
      call.read(present[i].second, Use::read, {"grads", i}, grads[i]);
      sums[i] = sums_[present[i].first];
    }
    const double amount = read_number(call.check(), weight, {"weight"});
    call.run([&](const Context& context) {
      accumulate_grads(grads, sums, amount, context);
      const detail::Executor executor(call.device(), context);
      executor.decide(detail::AddWeight{{}, total(), amount}, nullptr, 1);
      is_captured_ = is_captured_ || executor.is_capturing();
    });
    has_weight_ = has_weight_ || amount > 0;
  }

  py::object result(bool as_mean) const {
    if (as_mean && !has_weight_ && !is_captured_)
      throw py::value_error("GradAccumulator.mean: nothing with any weight has been added");
    Call call(kName, paths_in(tree_.get()));
    anchor(call);
    std::vector<Result> results(sums_.size());
    std::vector<Tensor> out(sums_.size());
    for (std::size_t i = 0; i < out.size(); ++i)
      out[i] = (results[i] = call.empty(sums_[i])).tensor;
    const double* factor = as_mean ? &total()->reciprocal : nullptr;
    call.run([&](const Context& context) { detail::scale(sums_, out, 1, factor, context); });
    Leaves leaves;
    for (const Result& result : results) leaves.push_back(call.deliver(result));
    return tree_->rebuild(leaves);
  }

  void reset() {
    Call call(kName, paths_in(tree_.get()));
    anchor(call);
    has_weight_ = false;
    call.run([&](const Context& context) {
      const detail::Backend backend(call.device(), context);
      for (const Tensor& sum : sums_) backend.fill_zero(sum.data, sum.size() * size_of(sum.dtype));
      backend.fill_zero(total(), sizeof(detail::TotalWeight));
    });
  }

 private:
  /// Puts a call in the parameters' library, and on the sums' device.
  void anchor(Call& call) const { call.adopt(tree_->leaves()[0], sums_[0].device); }

  detail::TotalWeight* total() const {
    return static_cast<detail::TotalWeight*>(total_.tensor.data);
  }

  std::shared_ptr<Tree> tree_;
  std::vector<py::object> owners_;
  std::vector<Tensor> sums_;
  Result total_;
  bool has_weight_ = false;
  bool is_captured_ = false;  ///< A graph may then have added more than the host knows of.
  Workspace workspace_;
};

}  // namespace

void bind_accumulator(py::module_& module) {
  py::class_<Accumulator>(module, "Accumulator")
      .def(py::init<std::shared_ptr<Tree>>())
      .def("add", &Accumulator::add)
      .def("result", &Accumulator::result)
      .def("reset", &Accumulator::reset);
}

}  // namespace optimcore::bindings
