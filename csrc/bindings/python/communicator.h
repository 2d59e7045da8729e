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

  void exchange(detail::Collective collective,
                std::span<const detail::Transfer> transfers) override {
    if (transfers.empty()) return;
    const WithGil gil;
    py::list listed;
    for (const auto& [position, owner, axes, local, whole, is_state] : transfers) {
      const auto ours = whole.data != nullptr ? std::optional(Buffer{{}, whole}) : std::nullopt;
      listed.append(py::make_tuple(position, owner, axes, Buffer{{}, local}, ours, is_state));
    }
    constexpr std::array kMethods = {"gather", "scatter", "sum"};
    call_with(object_.attr(kMethods.at(static_cast<std::size_t>(collective))), listed);
  }

 private:
  const Call& call_;
  py::handle object_;
  const std::string& has_gradient_;
  bool has_shards_;
};

}  // namespace optimcore::bindings
