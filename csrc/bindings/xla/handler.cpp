// The handlers that XLA calls, and the dry run with which optimcore.jax checks a call as it traces.
#include <pybind11/stl.h>
#include <xla/ffi/api/ffi.h>

#include <deque>
#include <utility>
#include <variant>

#include "backend/cpu/thread_pool_adapter.h"
#include "bindings/python/bind.h"
#include "bindings/xla/frame.h"
#include "core/backend.h"
#include "core/check.h"
#include "core/layout.h"
#include "core/workspace.h"
#include "products/fortran_blas.h"

namespace optimcore::bindings {
namespace {

namespace ffi = xla::ffi;
using detail::cpu::ThreadPoolAdapter;

Tensor tensor_of(ffi::AnyBuffer buffer, Device device) {
  Dims shape;
  shape.assign(buffer.dimensions().begin(), buffer.dimensions().size());
  void* data = buffer.untyped_data();
  switch (buffer.element_type()) {
    case ffi::F64: return view(data, DType::float64, shape, device);
    case ffi::F32: return view(data, DType::float32, shape, device);
    case ffi::F16: return view(data, DType::float16, shape, device);
    case ffi::BF16: return view(data, DType::bfloat16, shape, device);
    case ffi::S16: return view(data, DType::int16, shape, device);
    case ffi::U32: return view(data, DType::float32, shape, device);  // Only its address is used.
    case ffi::S8:
    case ffi::U8: return view(data, DType::int8, shape, device);
    case ffi::S32:
      if (shape.size() == 2 && shape[1] == 2) return counts_from_pairs(data, shape, device);
      [[fallthrough]];
    default: throw TypeError("arrays must be float64, float32, float16 or bfloat16");
  }
}

/// Hands out the parts of a buffer, one after another.
auto carving(const Tensor& buffer) {
  return [buffer, used = std::size_t{0}](std::size_t bytes, Device) mutable {
    char* part = static_cast<char*>(buffer.data) + used;
    used += detail::round_up(bytes, 16);
    const bool fits = std::cmp_less_equal(used, buffer.size());
    return std::shared_ptr<void>(std::shared_ptr<void>(), fits ? part : nullptr);
  };
}

/// XLA may record a `kReplayable` call in a CUDA graph. Memory from its allocator would be gone by
/// the replay, so such a call has one more result, which is its scratch.
template <bool kReplayable>
ffi::Error run(Context context, Device device, std::string_view operation,
               ffi::Span<const double> numbers, ffi::Span<const std::int64_t> integers,
               ffi::RemainingArgs in, ffi::RemainingRets out) try {
  Frame frame{operation, {numbers.begin(), numbers.size()}, {integers.begin(), integers.size()}};
  frame.context = std::move(context);
  frame.in.reserve(in.size());
  frame.out.reserve(out.size());
  for (std::size_t i = 0; i < in.size(); ++i)
    frame.in.push_back(tensor_of(*in.get<ffi::AnyBuffer>(i), device));
  for (std::size_t i = 0; i < out.size(); ++i)
    frame.out.push_back(tensor_of(**out.get<ffi::AnyBuffer>(i), device));
  if (kReplayable && device.is_cuda()) frame.context.allocate = carving(frame.out.back());
  if (kReplayable) frame.out.pop_back();
  run_operation(frame);
  return ffi::Error::Success();
} catch (const std::bad_alloc& error) {
  return {ffi::ErrorCode::kResourceExhausted, error.what()};
} catch (const std::exception& error) {
  return ffi::Error::InvalidArgument(error.what());
}

template <class Binding>
auto with_frame(Binding binding) {
  return std::move(binding)
      .template Attr<std::string_view>("operation")
      .template Attr<ffi::Span<const double>>("numbers")
      .template Attr<ffi::Span<const std::int64_t>>("integers")
      .RemainingArgs()
      .RemainingRets();
}

template <bool kOnCuda, bool kReplayable>
auto make_handler() {
  if constexpr (kOnCuda) {
    return with_frame(ffi::Ffi::Bind()
                          .Ctx<ffi::PlatformStream<void*>>()
                          .Ctx<ffi::DeviceOrdinal>()
                          .Ctx<ffi::ScratchAllocator>())
        .To([](void* stream, std::int32_t ordinal, ffi::ScratchAllocator scratch, auto... frame) {
          Context context;
          context.stream = stream;
          context.allocate = [&](std::size_t bytes, Device) {
            return std::shared_ptr<void>(std::shared_ptr<void>(),
                                         scratch.Allocate(bytes, 16).value_or(nullptr));
          };
          return run<kReplayable>(std::move(context), Device::cuda(ordinal), frame...);
        });
  } else {
    return with_frame(ffi::Ffi::Bind().Ctx<ffi::ThreadPool>())
        .To([](ffi::ThreadPool threads, auto... frame) {
          ThreadPoolAdapter pool(
              [&](ThreadPoolAdapter::Task task) { threads.Schedule(std::move(task)); });
          Context context;
          context.multiply = detail::multiply_with_blas;
          context.threads = static_cast<int>(
              std::clamp<std::int64_t>(threads.num_threads(), 1, detail::cpu::thread_count(0)));
          return run<kReplayable>(std::move(context), Device::cpu(), frame...);
        });
  }
}

template <bool kOnCuda, bool kReplayable>
XLA_FFI_Error* handle(XLA_FFI_CallFrame* call) {
  static const auto* handler = make_handler<kOnCuda, kReplayable>().release();
  auto* extension = call->extension_start;
  if (extension == nullptr || extension->type != XLA_FFI_Extension_Metadata)
    return handler->Call(call);
  // ffi.h would declare its own version, which older releases of JAX refuse. Nothing newer than
  // this one is used.
  XLA_FFI_Metadata& metadata = *reinterpret_cast<XLA_FFI_Metadata_Extension*>(extension)->metadata;
  metadata.api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, 0, 1};
  metadata.traits = kReplayable ? XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE : 0;
  return nullptr;
}

/// A number that is known, an array's shape and dtype, or a vector of known numbers.
using Abstract =
    std::variant<double, std::pair<std::vector<std::int64_t>, std::string>, std::vector<double>>;

/// Throws what the operation would. `paths` name the entries of its lists.
void dry_run(const std::string& operation, const std::vector<Abstract>& in,
             const std::vector<Abstract>& out, const std::vector<double>& numbers,
             const std::vector<std::int64_t>& integers, const std::vector<std::string>& paths) {
  std::deque<double> values;  // Single numbers are read, so they have memory. Unknown ones are 0.
  std::uintptr_t unmapped = std::uintptr_t{1} << 60;
  const auto imagine = [&](const Abstract& array) {
    if (const double* known = std::get_if<double>(&array))
      return view(&values.emplace_back(*known), DType::float64, {});
    if (const auto* known = std::get_if<std::vector<double>>(&array))
      return view(known->data(), DType::float64, {std::ssize(*known)});
    const auto& [shape, dtype] = std::get<1>(array);
    void* data = reinterpret_cast<void*>(unmapped);  // NOLINT(performance-no-int-to-ptr)
    if (shape.empty()) data = &values.emplace_back();
    const Tensor tensor = dtype == "int32"
                              ? counts_from_pairs(data, Dims(shape), {})
                              : view(data, detail::dtype_named(dtype).value(), Dims(shape));
    unmapped += detail::round_up(detail::bytes_of(tensor), 16);
    return tensor;
  };
  Frame frame{operation, numbers, integers};
  std::ranges::transform(in, std::back_inserter(frame.in), imagine);
  std::ranges::transform(out, std::back_inserter(frame.out), imagine);
  Workspace workspace;
  workspace.contents().dry_run = true;
  frame.context.workspace = &workspace;
  frame.context.multiply = detail::multiply_with_blas;
  frame.context.name = [&](std::string_view list, std::size_t i) {
    return std::string(list) + (i < paths.size() ? paths[i] : "");
  };
  try {
    run_operation(frame);
  } catch (const detail::DryRunPassed&) {  // NOLINT(bugprone-empty-catch)
  }
}

}  // namespace

void bind_xla_handlers(pybind11::module_& module) {
  module.def("xla_handler", [](bool on_cuda, bool replayable) {
    const auto plain = on_cuda ? &handle<true, false> : &handle<false, false>;
    const auto with_scratch = on_cuda ? &handle<true, true> : &handle<false, true>;
    return pybind11::capsule(reinterpret_cast<void*>(replayable ? with_scratch : plain));
  });
  module.def("xla_use_blas", [](const pybind11::capsule& sgemm, const pybind11::capsule& dgemm) {
    detail::gemm<double> = reinterpret_cast<detail::Gemm<double>>(dgemm.get_pointer());
    detail::gemm<float> = reinterpret_cast<detail::Gemm<float>>(sgemm.get_pointer());
  });
  module.def("xla_dry_run", &dry_run);
  module.def("require_floating",
             [](const char* operation, const char* name, const std::string& dtype) {
               const std::optional<DType> known = detail::dtype_named(dtype);
               if (!known || !detail::is_floating(*known))
                 detail::Checker(operation, {}).fail_floating({name}, dtype);
             });
}

}  // namespace optimcore::bindings
