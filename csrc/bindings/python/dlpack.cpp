#include "bindings/python/dlpack.h"

#include <pybind11/stl.h>

namespace optimcore::bindings {
namespace {

constexpr const char* kVersioned = "dltensor_versioned";
constexpr const char* kLegacy = "dltensor";

DType dtype_of(DLDataType type, const Checker& check, Name name) {
  for (std::size_t i = 0; i < kDTypes.size(); ++i) {
    if (type.code == kDTypes[i].code && type.bits == kDTypes[i].bits && type.lanes == 1) {
      return static_cast<DType>(i);
    }
  }
  const char* kind = type.code == kDLInt       ? "int"
                     : type.code == kDLUInt    ? "uint"
                     : type.code == kDLComplex ? "complex"
                                               : "float";
  const std::string lanes = type.lanes != 1 ? "x" + std::to_string(type.lanes) : "";
  check.fail_floating(name, kind + std::to_string(type.bits) + lanes);
}

Device device_of(DLDevice device, const Checker& check, Name name) {
  if (device.device_type == kDLCPU || device.device_type == kDLCUDAHost) return Device::cpu();
  if ((device.device_type == kDLCUDA || device.device_type == kDLCUDAManaged) &&
      device.device_id >= 0) {
    return Device::cuda(device.device_id);
  }
  check.fail(name, "must be on the CPU or CUDA, got DLPack device type " +
                       std::to_string(device.device_type));
}

template <class Managed>
py::capsule export_buffer(const Buffer& buffer) {
  constexpr bool kHasVersion = std::is_same_v<Managed, DLManagedTensorVersioned>;
  static constexpr const char* kName = kHasVersion ? kVersioned : kLegacy;
  struct Owner {
    Buffer buffer;
    Managed managed;
  };
  auto* owner = new Owner{buffer, {}};
  Tensor& tensor = owner->buffer.tensor;
  for (std::size_t axis = 0; axis < tensor.shape.size(); ++axis) {
    tensor.strides[axis] /= size_of(tensor.dtype);
  }
  Managed& managed = owner->managed;
  managed.dl_tensor = {tensor.data,
                       to_dlpack(tensor.device),
                       static_cast<std::int32_t>(tensor.shape.size()),
                       kDTypes[static_cast<std::size_t>(tensor.dtype)],
                       tensor.shape.begin(),
                       tensor.strides.begin(),
                       0};
  managed.manager_ctx = owner;
  managed.deleter = [](Managed* self) { delete static_cast<Owner*>(self->manager_ctx); };
  if constexpr (kHasVersion) managed.version = {DLPACK_MAJOR_VERSION, 0};
  return py::capsule(&managed, kName, [](PyObject* capsule) {
    // A consumer renames the capsule when it takes over the duty to delete.
    if (PyCapsule_IsValid(capsule, kName) == 0) return;
    auto* unused = static_cast<Managed*>(PyCapsule_GetPointer(capsule, kName));
    unused->deleter(unused);
  });
}

}  // namespace

void from_dlpack(const DLTensor& source, Tensor& out, const Checker& check, Name name) {
  if (source.ndim < 0 || (source.ndim > 0 && source.shape == nullptr)) {
    check.fail(name, "exported no shape");
  }
  out.dtype = dtype_of(source.dtype, check, name);
  out.device = device_of(source.device, check, name);
  out.data =
      source.data != nullptr ? static_cast<char*>(source.data) + source.byte_offset : nullptr;
  out.writable = true;
  out.shape.assign(source.shape, source.ndim);
  if (source.strides == nullptr) {
    out = view(out.data, out.dtype, out.shape, out.device);
    return;
  }
  out.strides.resize(source.ndim);
  std::int64_t* strides = out.strides.begin();
  // Unsigned, because the stride of an axis of length 1 may be anything.
  const std::uint64_t bytes = size_of(out.dtype);
  for (int axis = 0; axis < source.ndim; ++axis) {
    strides[axis] = static_cast<std::int64_t>(bytes * source.strides[axis]);
  }
}

void from_capsule(py::handle capsule, Tensor& out, const Checker& check, Name name) {
  if (PyCapsule_IsValid(capsule.ptr(), kLegacy) != 0) {
    const auto* managed =
        static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule.ptr(), kLegacy));
    return from_dlpack(managed->dl_tensor, out, check, name);
  }
  if (PyCapsule_IsValid(capsule.ptr(), kVersioned) == 0) {
    check.fail<TypeError>(name, "did not export an unused DLPack capsule");
  }
  const auto* managed =
      static_cast<DLManagedTensorVersioned*>(PyCapsule_GetPointer(capsule.ptr(), kVersioned));
  if (managed->version.major != DLPACK_MAJOR_VERSION) {
    check.fail<TypeError>(name,
                          "must export DLPack 1, got " + std::to_string(managed->version.major));
  }
  from_dlpack(managed->dl_tensor, out, check, name);
  out.writable =
      (managed->flags & (DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED)) == 0;
}

std::shared_ptr<void> allocate_words(const DLPackExchangeAPI& api, std::int64_t words,
                                     Device device) {
  DLTensor wanted{nullptr, to_dlpack(device), 1, {kDLInt, 64, 1}, &words, nullptr, 0};
  DLManagedTensorVersioned* managed = nullptr;
  const auto ignore = [](void* /*context*/, const char* /*kind*/, const char* /*message*/) {};
  if (api.managed_tensor_allocator(&wanted, &managed, nullptr, ignore) != 0) return nullptr;
  return {static_cast<char*>(managed->dl_tensor.data) + managed->dl_tensor.byte_offset,
          [managed](void* /*data*/) { managed->deleter(managed); }};
}

void bind_buffer(py::module_& module) {
  using Pair = std::optional<std::pair<int, int>>;
  const auto device = [](const Buffer& buffer) {
    const DLDevice where = to_dlpack(buffer.tensor.device);
    return std::pair<int, int>(where.device_type, where.device_id);
  };
  py::class_<Buffer>(module, "Buffer")
      .def("__dlpack_device__", device)
      .def(
          "__dlpack__",
          // No stream needs ordering: the call that filled the buffer has finished.
          [device](const Buffer& buffer, const py::object& /*stream*/, Pair version, Pair wanted,
                   std::optional<bool> copy) {
            if (copy.value_or(false) || (wanted && *wanted != device(buffer))) {
              throw py::buffer_error("a Buffer is exported in place, never copied");
            }
            return version && version->first >= 1 ? export_buffer<DLManagedTensorVersioned>(buffer)
                                                  : export_buffer<DLManagedTensor>(buffer);
          },
          py::kw_only(), py::arg("stream") = py::none(), py::arg("max_version") = py::none(),
          py::arg("dl_device") = py::none(), py::arg("copy") = py::none());
}

}  // namespace optimcore::bindings
