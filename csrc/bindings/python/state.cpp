#include "bindings/python/state.h"

#include "core/backend.h"

namespace optimcore::bindings {

using detail::bytes_of;

void State::extend(Call& call, std::span<Parameter> params, std::span<const StateSpec> specs,
                   std::size_t first) {
  std::vector<Result> averages(params.size());
  for (std::size_t i = 0; i < params.size(); ++i) {
    if (!specs[i].ema) continue;
    averages[i] =
        call.empty(detail::slot_layout(params[i].value, *specs[i].ema, detail::SlotKind::average));
    params[i].ema = averages[i].tensor;
  }
  Result block;
  std::vector<Entry> added = detail::place_state(params, specs, [&](std::size_t bytes) {
    block = call.empty(DType::int64, {static_cast<std::int64_t>(bytes / 8)});
    return block.tensor.data;
  });
  call.run(
      [&](const Context& context) { detail::restart_state({&block.tensor, 1}, params, context); });

  if (entries_.empty()) entries_.push_back(added[0]);
  for (Entry& entry : std::span(added).subspan(1)) {
    entry.param += first;
    entries_.push_back(std::move(entry));
  }
  owners_.push_back(block.array);
  blocks_.push_back(block.tensor);
  averages_.insert(averages_.end(), averages.begin(), averages.end());
}

void State::clear(Call& call, std::span<const Parameter> params) const {
  call.run([&](const Context& context) { detail::restart_state(blocks_, params, context); });
}

Leaves State::averages(const Call& call) const {
  Leaves leaves;
  for (const Result& average : averages_) {
    const py::object array = average.array ? call.deliver(average) : py::none();
    // A new view, so that nobody can swap the memory under ours.
    const bool ours = array.is(average.array) && kind_of(array).first_class;
    leaves.push_back(ours ? py::object(array[py::ellipsis()]) : array);
  }
  return leaves;
}

py::list State::blank_copies() const {
  py::list copies;
  for (const Entry& entry : entries_) {
    const Tensor& tensor = entry.tensor;
    copies.append(py::array(
        py::dtype(detail::to_text(tensor.dtype == DType::bfloat16 ? DType::int16 : tensor.dtype)),
        std::vector(tensor.shape.begin(), tensor.shape.end()),
        std::vector(tensor.strides.begin(), tensor.strides.end())));
  }
  return copies;
}

void State::transfer(Call& call, const py::list& copies, bool to_host) const {
  std::vector<void*> addresses;
  for (std::size_t e = 0; e < entries_.size(); ++e) {
    auto copy = copies[e].cast<py::array>();
    if (static_cast<std::size_t>(copy.nbytes()) != bytes_of(entries_[e].tensor)) {
      throw py::value_error("an array does not fit the state that it is a copy of");
    }
    addresses.push_back(copy.mutable_data());
  }
  call.run([&](const Context& context) {
    const detail::Backend backend(entries_[0].tensor.device, context);
    for (std::size_t e = 0; e < entries_.size(); ++e) {
      void* own = entries_[e].tensor.data;
      backend.copy(to_host ? addresses[e] : own, to_host ? own : addresses[e],
                   bytes_of(entries_[e].tensor));
    }
    backend.synchronize();
  });
}

}  // namespace optimcore::bindings
