#include "bindings/python/call.h"

#include <algorithm>

#include "core/backend.h"
#include "core/layout.h"
#include "core/pinned.h"

namespace optimcore::bindings {

py::tuple to_tuple(const Dims& dims) {
  py::tuple tuple(dims.size());
  for (std::size_t axis = 0; axis < dims.size(); ++axis) tuple[axis] = dims[axis];
  return tuple;
}

py::tuple strides_in_elements(const Tensor& tensor) {
  py::tuple tuple(tensor.strides.size());
  for (std::size_t axis = 0; axis < tensor.strides.size(); ++axis)
    tuple[axis] = tensor.strides[axis] / size_of(tensor.dtype);
  return tuple;
}

Call::Call(const char* operation, Paths paths, Workspace* workspace)
    : check_(operation, context_), paths_(std::move(paths)) {
  context_.workspace = workspace;
  context_.name = [this](std::string_view list, std::size_t index) {
    const WithGil gil;
    const bool has_path = paths_ && list != "groups";
    return std::string(list) + (has_path ? paths_(index) : "[" + std::to_string(index) + "]");
  };
  context_.allocate = [this](std::size_t bytes, Device /*device*/) { return scratch(bytes); };
  context_.multiply = [this](const MatrixProduct& product) { multiply(product); };
}

/// Called without the GIL.
void Call::multiply(const MatrixProduct& product) const {
  const WithGil gil;
  call_with(libraries_[0]->library.attr("multiply"), Buffer{{}, product.out},
            Buffer{{}, product.left}, Buffer{{}, product.right}, product.alpha, product.beta);
}

/// Called without the GIL.
std::shared_ptr<void> Call::scratch(std::size_t bytes) {
  const auto words = static_cast<std::int64_t>(detail::round_up(bytes, 8) / 8);
  if (!libraries_.empty() && libraries_[0]->exchange != nullptr) {
    // If this fails, the slow way raises the library's own error.
    if (auto memory = allocate_words(*libraries_[0]->exchange, words, device_)) return memory;
  }
  const WithGil gil;
  const Result block = empty(DType::int64, {words});
  return {block.tensor.data, [owner = new py::object(block.array)](void* /*data*/) {
            const WithGil gil_again;
            delete owner;
          }};
}

/// Replaces `array` by the plain array behind it, and returns that one's kind.
const ArrayKind& Call::resolve(py::handle& array, Use use, Name name) {
  const ArrayKind& kind = kind_of(array);
  if (!kind.library) {
    check_.fail<TypeError>(name,
                           "must be a numpy array or a DLPack tensor, got " + type_name(array));
  }
  if (!kind.refusal.empty()) check_.fail<TypeError>(name, kind.refusal);
  if (use == Use::write || use == Use::rescale) {
    if (!kind.immutable.empty()) check_.fail(name, "cannot be written to: " + kind.immutable);
    note_write(array, kind);
  }
  if (kind.unwrap) {
    const auto [inner, is_shard] =
        call_with(kind.unwrap, array).cast<std::pair<py::object, bool>>();
    if (is_shard) shard_ = name;
    array = held_.emplace_back(inner);
    return resolve(array, use, name);
  }
  const bool sign_matters = use == Use::read || use == Use::write;
  if (sign_matters && is_negated(array, kind)) {
    if (use == Use::write) check_.fail(name, "cannot be written to: it is a lazily negated view");
    array = held_.emplace_back(array.attr("resolve_neg")());
    return kind_of(array);
  }
  return kind;
}

void Call::read(py::handle array, Use use, Name name, Tensor& out) {
  try {
    const ArrayKind& kind = resolve(array, use, name);
    if (py::object capsule = read_array(array, kind, out, check_, name)) {
      held_.push_back(std::move(capsule));
    }
    note_library(kind, out);
  } catch (py::error_already_set& error) {
    refuse(error, check_, name);
  }
}

void Call::add_library(const ArrayKind& kind, Device device) {
  if (libraries_.empty()) device_ = device;
  const auto same = [&](const ArrayKind* other) { return other->library.is(kind.library); };
  if (device == device_ && std::ranges::none_of(libraries_, same)) libraries_.push_back(&kind);
}

void Call::require_whole(const char* advice) const {
  if (!shard_) return;
  check_.fail(
      *shard_,
      std::string("is a shard of a DTensor, so this would miss the other ranks' parts: ") + advice);
}

void Call::reduce_with(py::handle function) {
  if (function.is_none()) return;
  shard_.reset();
  context_.reduce = [this, function](const Totals& totals) {
    const WithGil gil;
    call_with(function, buffer_of(totals), totals.combine == Totals::Combine::max);
  };
}

Buffer Call::buffer_of(const Totals& totals) const {
  const Dims shape{static_cast<std::int64_t>(totals.tensors),
                   static_cast<std::int64_t>(totals.per_tensor)};
  return {nullptr, view(totals.values, DType::float64, shape, device_)};
}

Result Call::empty(DType dtype, const Dims& shape) {
  return empty(detail::layout_of(dtype, shape));
}

Result Call::empty(Tensor layout) {
  if (libraries_.empty()) libraries_.push_back(&kind_of(py::array()));
  const ArrayKind& leader = *libraries_[0];
  layout.device = device_;
  if (!leader.first_class) {
    const std::size_t bytes = std::max<std::int64_t>(layout.size(), 1) * size_of(layout.dtype);
    Buffer buffer{detail::Backend(device_, context_).allocate_lasting(bytes), std::move(layout)};
    buffer.tensor.data = buffer.memory.get();
    return {py::cast(buffer), buffer.tensor};
  }
  static const py::handle kAllocator = interned("allocator");
  const py::object allocator =
      call_with(leader.library.attr(kAllocator), static_cast<int>(layout.dtype), device_.index());
  Result result{call_with(allocator, to_tuple(layout.shape), strides_in_elements(layout)), {}};
  read_array(result.array, kind_of(result.array), result.tensor, check_, {"a new array"});
  if (!device_.is_cuda()) {
    detail::ask_for_huge_pages(result.tensor.data, layout.size() * size_of(layout.dtype));
  }
  return result;
}

Result Call::pinned(const Tensor& layout) const {
  Buffer buffer{detail::allocate_pinned(detail::bytes_of(layout), device_), layout};
  buffer.tensor.data = buffer.memory.get();
  const py::module_ library = py::module_::import(libraries_[0]->is_torch ? "torch" : "numpy");
  return {call_with(library.attr("from_dlpack"), buffer), buffer.tensor};
}

void* Call::stream_of(const ArrayKind& kind) const {
  void* stream = nullptr;
  if (kind.exchange == nullptr) {
    return PyLong_AsVoidPtr(call_with(kind.library.attr("stream"), device_.index()).ptr());
  }
  if (kind.exchange->current_work_stream(kDLCUDA, device_.index(), &stream) != 0) {
    throw py::error_already_set();
  }
  return stream;
}

void Call::run(const std::function<void(const Context&)>& work) {
  static const py::handle kIsTracing = interned("is_tracing");
  for (const ArrayKind* kind : libraries_) {
    if (kind->is_torch && call_with(kind->library.attr(kIsTracing)).ptr() == Py_True)
      check_.fail({"this call"},
                  "cannot be traced by make_fx: make it outside the traced function");
  }
  // A library whose stream is not ours, or is unknown, could touch its arrays at any time. So its
  // work is finished before ours starts, and ours before the call returns.
  std::vector<Context> others;
  bool finish = false;
  if (device_.is_cuda()) {
    for (const ArrayKind* kind : libraries_) {
      void* stream = stream_of(*kind);
      if (kind == libraries_[0]) context_.stream = stream;
      if (stream != context_.stream) others.emplace_back().stream = stream;
      finish = finish || !kind->first_class || !others.empty();
    }
  }
  {
    const WithoutGil no_gil;
    for (const Context& other : others) detail::Backend(device_, other).synchronize();
    work(context_);
    if (finish) detail::Backend(device_, context_).synchronize();
  }
  if (torch_ == nullptr) return;
  static const py::handle kWritten = interned("written");
  const py::list written(written_torch_.size());
  for (std::size_t i = 0; i < written_torch_.size(); ++i) {
    PyList_SET_ITEM(written.ptr(), i, written_torch_[i].inc_ref().ptr());
  }
  call_with(py::getattr(torch_->library, kWritten), written);
}

py::object Call::deliver(const Result& result) const {
  const ArrayKind& leader = *libraries_[0];
  return leader.first_class ? result.array : call_with(leader.library.attr("adopt"), result.array);
}

py::tuple Call::deliver_all(std::span<const Result> results) const {
  py::tuple all(results.size());
  for (std::size_t k = 0; k < results.size(); ++k)
    all[k] = results[k].array ? deliver(results[k]) : py::none();
  return all;
}

}  // namespace optimcore::bindings
