// The engine's collectives, as calls of a `Communicator` of optimcore.torch.distributed.
#pragma once

#include <pybind11/stl.h>

#include "bindings/python/call.h"
#include "distributed/communicator.h"

namespace optimcore::bindings {

class PythonCommunicator final : public detail::Communicator {
 public:
  /// `has_gradient` has a byte for each parameter of the step.
  PythonCommunicator(const Call& call, py::handle object, const std::string& has_gradient)
      : call_(call),
        object_(object),
        has_gradient_(has_gradient),
        has_shards_(object.attr("has_shards").cast<bool>()) {}

  bool has_shards() const override { return has_shards_; }

  void begin() override {
    const WithGil gil;
    call_with(object_.attr("begin"), py::bytes(has_gradient_));
  }

  void all_reduce(const Totals& totals, detail::Scope scope) override {
    const WithGil gil;
    call_with(object_.attr("all_reduce"), call_.buffer_of(totals),
              totals.combine == Totals::Combine::max, scope == detail::Scope::model);
  }

  void add_up(std::span<const detail::PartialSums> sums) override { combine(sums, false); }
  void take_maxima(std::span<const detail::PartialSums> values) override { combine(values, true); }

  detail::Transfer all_to_all(std::uint32_t position, const Tensor& send,
                              const Tensor& receive) override {
    return start("all_to_all", position, Buffer{{}, send}, Buffer{{}, receive});
  }

  detail::Transfer all_gather(std::uint32_t position, const Tensor& buffer,
                              std::span<const std::size_t> sizes) override {
    return start("all_gather", position, Buffer{{}, buffer},
                 std::vector(sizes.begin(), sizes.end()));
  }

  void wait(detail::Transfer transfer) override {
    const WithGil gil;
    call_with(waits_.at(static_cast<std::size_t>(transfer)));
  }

 private:
  void combine(std::span<const detail::PartialSums> parts, bool by_maximum) {
    if (parts.empty()) return;
    const WithGil gil;
    py::list listed;
    for (const auto& [position, axes, values] : parts)
      listed.append(py::make_tuple(position, axes, Buffer{{}, values}));
    call_with(object_.attr("add_up"), listed, by_maximum);
  }

  detail::Transfer start(const char* method, const auto&... arguments) {
    const WithGil gil;
    waits_.push_back(call_with(object_.attr(method), arguments...));
    return static_cast<detail::Transfer>(waits_.size() - 1);
  }

  const Call& call_;
  py::handle object_;
  const std::string& has_gradient_;
  bool has_shards_;
  std::vector<py::object> waits_;  ///< A function for each transfer.
};

}  // namespace optimcore::bindings
