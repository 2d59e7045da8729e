#include "bindings/xla/frame.h"

#include <pybind11/stl.h>

#include <utility>

#include "backend/cpu/thread_pool_adapter.h"
#include "bindings/python/bind.h"
#include "core/backend.h"
#include "optimcore/errors.h"

namespace optimcore::bindings {
namespace {

using detail::cpu::ThreadPoolAdapter;

/// Fills in what all of XLA's argument structs start with.
template <class Args>
Args blank(std::size_t size) {
  Args args{};
  args.struct_size = size;
  return args;
}

/// False if XLA reported an error.
bool succeeded(const XLA_FFI_Api& api, XLA_FFI_Error* error) {
  if (error == nullptr) return true;
  auto args = blank<XLA_FFI_Error_Destroy_Args>(XLA_FFI_Error_Destroy_Args_STRUCT_SIZE);
  args.error = error;
  api.XLA_FFI_Error_Destroy(&args);
  return false;
}

Tensor tensor_of(const void* opaque, Device device) {
  const auto& buffer = *static_cast<const XLA_FFI_Buffer*>(opaque);
  Dims shape;
  shape.assign(buffer.dims, buffer.rank);
  switch (buffer.dtype) {
    case XLA_FFI_DataType_F64: return view(buffer.data, DType::float64, shape, device);
    case XLA_FFI_DataType_F32: return view(buffer.data, DType::float32, shape, device);
    case XLA_FFI_DataType_F16: return view(buffer.data, DType::float16, shape, device);
    case XLA_FFI_DataType_BF16: return view(buffer.data, DType::bfloat16, shape, device);
    // JAX has no 64-bit integers by default, so counts travel as pairs of words.
    case XLA_FFI_DataType_S32:
      if (buffer.rank == 2 && shape[1] == 2)
        return view(buffer.data, DType::int64, {shape[0]}, device);
      [[fallthrough]];
    default: throw TypeError("arrays must be float64, float32, float16 or bfloat16");
  }
}

std::shared_ptr<void> allocate(const XLA_FFI_CallFrame& call, std::size_t bytes) {
  auto args =
      blank<XLA_FFI_DeviceMemory_Allocate_Args>(XLA_FFI_DeviceMemory_Allocate_Args_STRUCT_SIZE);
  args.ctx = call.ctx;
  args.size = bytes;
  args.alignment = 16;
  if (!succeeded(*call.api, call.api->XLA_FFI_DeviceMemory_Allocate(&args))) return nullptr;
  return {args.data, [&call, bytes](void* data) {
            auto back =
                blank<XLA_FFI_DeviceMemory_Free_Args>(XLA_FFI_DeviceMemory_Free_Args_STRUCT_SIZE);
            back.ctx = call.ctx;
            back.size = bytes;
            back.data = data;
            succeeded(*call.api, call.api->XLA_FFI_DeviceMemory_Free(&back));
          }};
}

/// As many as XLA's pool has, unless optimcore is set to fewer.
int threads_for(const XLA_FFI_CallFrame& call) {
  std::int64_t count = 1;
  auto args =
      blank<XLA_FFI_ThreadPool_NumThreads_Args>(XLA_FFI_ThreadPool_NumThreads_Args_STRUCT_SIZE);
  args.ctx = call.ctx;
  args.num_threads = &count;
  if (!succeeded(*call.api, call.api->XLA_FFI_ThreadPool_NumThreads(&args))) return 1;
  return static_cast<int>(std::clamp<std::int64_t>(count, 1, detail::cpu::thread_count(0)));
}

/// A task that the pool refuses is dropped.
void schedule(const XLA_FFI_CallFrame& call, ThreadPoolAdapter::Task task) {
  auto args = blank<XLA_FFI_ThreadPool_Schedule_Args>(XLA_FFI_ThreadPool_Schedule_Args_STRUCT_SIZE);
  args.ctx = call.ctx;
  args.task = [](void* data) {
    (*std::unique_ptr<ThreadPoolAdapter::Task>(static_cast<ThreadPoolAdapter::Task*>(data)))();
  };
  args.data = new ThreadPoolAdapter::Task(std::move(task));
  if (!succeeded(*call.api, call.api->XLA_FFI_ThreadPool_Schedule(&args)))
    delete static_cast<ThreadPoolAdapter::Task*>(args.data);
}

/// Hands out the parts of a buffer, one after another.
auto carving(const XLA_FFI_Buffer& buffer) {
  return [&buffer, used = std::size_t{0}](std::size_t bytes, Device) mutable {
    char* part = static_cast<char*>(buffer.data) + used;
    used += detail::round_up(bytes, 16);
    const bool fits = std::cmp_less_equal(used, buffer.dims[0]);
    return std::shared_ptr<void>(std::shared_ptr<void>(), fits ? part : nullptr);
  };
}

template <bool kOnCuda, bool kReplayable>
XLA_FFI_Error* handle(XLA_FFI_CallFrame* call) {
  if (call->extension_start != nullptr &&
      call->extension_start->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata& metadata =
        *reinterpret_cast<XLA_FFI_Metadata_Extension*>(call->extension_start)->metadata;
    // Nothing newer is used, and every release of JAX accepts this version.
    metadata.api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, 0, 1};
    metadata.traits = kReplayable ? XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE : 0;
    return nullptr;
  }
  try {
    Frame frame(*call, kOnCuda, kReplayable);
    ThreadPoolAdapter pool(
        [call](ThreadPoolAdapter::Task task) { schedule(*call, std::move(task)); });
    if (!kOnCuda) frame.context.threads = threads_for(*call);
    run_operation(frame);
    return nullptr;
  } catch (const std::exception& error) {
    auto args = blank<XLA_FFI_Error_Create_Args>(XLA_FFI_Error_Create_Args_STRUCT_SIZE);
    args.message = error.what();
    args.errc = dynamic_cast<const std::bad_alloc*>(&error) != nullptr
                    ? XLA_FFI_Error_Code_RESOURCE_EXHAUSTED
                    : XLA_FFI_Error_Code_INVALID_ARGUMENT;
    return call->api->XLA_FFI_Error_Create(&args);
  }
}

}  // namespace

Frame::Frame(const XLA_FFI_CallFrame& call, bool on_cuda, bool replayable) {
  const std::span results(call.rets.rets, call.rets.size - (replayable ? 1 : 0));
  Device device;
  if (on_cuda) {
    auto stream = blank<XLA_FFI_Stream_Get_Args>(XLA_FFI_Stream_Get_Args_STRUCT_SIZE);
    auto ordinal =
        blank<XLA_FFI_DeviceOrdinal_Get_Args>(XLA_FFI_DeviceOrdinal_Get_Args_STRUCT_SIZE);
    stream.ctx = ordinal.ctx = call.ctx;
    if (!succeeded(*call.api, call.api->XLA_FFI_Stream_Get(&stream)) ||
        !succeeded(*call.api, call.api->XLA_FFI_DeviceOrdinal_Get(&ordinal))) {
      throw DeviceError("XLA gave no CUDA stream");
    }
    device = Device::cuda(ordinal.device_ordinal);
    context.stream = stream.stream;
    context.allocate = [&call](std::size_t bytes, Device) { return allocate(call, bytes); };
    if (replayable)
      context.allocate = carving(*static_cast<XLA_FFI_Buffer*>(call.rets.rets[results.size()]));
  }
  in.reserve(call.args.size);
  out.reserve(call.rets.size);
  for (const void* buffer : std::span(call.args.args, call.args.size))
    in.push_back(tensor_of(buffer, device));
  for (const void* buffer : results) out.push_back(tensor_of(buffer, device));
  for (std::int64_t i = 0; i < call.attrs.size; ++i) {
    const std::string_view name(call.attrs.names[i]->ptr, call.attrs.names[i]->len);
    if (name == "operation") {
      const auto& text = *static_cast<const XLA_FFI_ByteSpan*>(call.attrs.attrs[i]);
      operation = {text.ptr, text.len};
      continue;
    }
    const auto& array = *static_cast<const XLA_FFI_Array*>(call.attrs.attrs[i]);
    if (name == "numbers") numbers = {static_cast<const double*>(array.data), array.size};
    if (name == "integers") integers = {static_cast<const std::int64_t*>(array.data), array.size};
  }
}

void bind_xla_handlers(pybind11::module_& module) {
  module.def("xla_handler", [](bool on_cuda, bool replayable) {
    const auto plain = on_cuda ? &handle<true, false> : &handle<false, false>;
    const auto with_scratch = on_cuda ? &handle<true, true> : &handle<false, true>;
    return pybind11::capsule(reinterpret_cast<void*>(replayable ? with_scratch : plain));
  });
}

}  // namespace optimcore::bindings
