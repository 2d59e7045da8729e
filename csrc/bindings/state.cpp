#include "bindings/state.h"

#include "ops/backend.h"
#include "ops/state.h"
#include "optimcore/batches.h"

namespace optimcore::bindings {
namespace {

/// A GPU cache line, and two of a CPU's.
constexpr std::size_t kAlignment = 128;

std::size_t bytes_of(const Tensor& tensor) { return tensor.size() * size_of(tensor.dtype); }

/// Zeroes `blocks`, and makes each average a copy of its weight.
void restart(Call& call, std::span<const Result> blocks, std::span<const Parameter> params) {
  std::vector<Tensor> weights;
  std::vector<Tensor> averages;
  for (const Parameter& param : params) {
    if (!param.ema) continue;
    weights.push_back(param.value);
    averages.push_back(*param.ema);
  }
  call.run([&](const Context& context) {
    const detail::Backend backend(call.device(), context);
    for (const Result& block : blocks) backend.fill_zero(block.tensor.data, bytes_of(block.tensor));
    for (const Tensor& average : averages) backend.fill_zero(average.data, bytes_of(average));
    if (!averages.empty()) accumulate_grads(weights, averages, 1, context);
  });
}

}  // namespace

void State::extend(Call& call, std::span<Parameter> params, std::span<const StateSpec> specs,
                   std::size_t first) {
  // Entries lie in the order in which a step checks them, which keeps its overlap check cheap.
  const Tensor count = detail::layout_of(DType::int64, {}, call.device());
  std::vector<Entry> added;
  std::vector<std::optional<Tensor>*> homes;
  std::vector<Result> averages(params.size());
  const auto add = [&](Entry entry, std::optional<Tensor>* home) {
    added.push_back(std::move(entry));
    homes.push_back(home);
  };
  if (entries_.empty()) add({Name::kWhole, "step_count", count}, nullptr);
  for (std::size_t i = 0; i < params.size(); ++i) {
    add({first + i, "step", count}, nullptr);
    detail::each_slot(specs[i], params[i],
                      [&](const auto& slot, auto& home, detail::SlotKind kind) {
                        if (!slot) return;
                        const Tensor layout = detail::slot_layout(params[i].value, *slot, kind);
                        if (kind != detail::SlotKind::average)
                          return add({first + i, slot->name, layout}, &home);
                        home = (averages[i] = call.empty(layout)).tensor;
                      });
  }

  std::size_t size = kAlignment;
  for (const Entry& entry : added) size += detail::round_up(bytes_of(entry.tensor), kAlignment);
  const Result block = call.empty(DType::int64, {static_cast<std::int64_t>(size / 8)});
  restart(call, {&block, 1}, params);

  char* next = static_cast<char*>(block.tensor.data);
  next += -reinterpret_cast<std::uintptr_t>(next) % kAlignment;
  for (std::size_t e = 0; e < added.size(); ++e) {
    Tensor& tensor = added[e].tensor;
    tensor.data = next;
    next += detail::round_up(bytes_of(tensor), kAlignment);
    if (homes[e] != nullptr) {
      *homes[e] = tensor;
    } else if (added[e].param != Name::kWhole) {
      params[added[e].param - first].step = static_cast<std::int64_t*>(tensor.data);
    }
  }
  for (std::size_t i = 0; i < params.size(); ++i) {
    if (params[i].ema) added.push_back({first + i, specs[i].ema->name, *params[i].ema});
  }
  blocks_.push_back(block);
  averages_.insert(averages_.end(), averages.begin(), averages.end());
  entries_.insert(entries_.end(), added.begin(), added.end());
}

void State::clear(Call& call, std::span<const Parameter> params) const {
  restart(call, blocks_, params);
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
