// Products through cuBLASLt, which is loaded at run time, so that nothing else depends on it. A
// toolkit may lack its header too, so the few calls are declared here. Its interface is stable.
#include <dlfcn.h>
#include <library_types.h>

#include <mutex>

#include "backend/cuda/launch.cuh"
#include "products/cuda/multiply.h"

namespace optimcore::detail::cuda {
namespace {

// The values of cuBLASLt's enumerators.
constexpr int kComputeFloat32 = 68, kComputeFloat64 = 70;
constexpr int kTransposeA = 3, kTransposeB = 4;
constexpr int kBatchCount = 5, kBatchStride = 6;

/// Null if there is none. One that the process already has is preferred.
void* open_library() {
  for (const int loaded : {RTLD_NOLOAD, 0}) {
    for (const char* name : {"libcublasLt.so.13", "libcublasLt.so.12"}) {
      if (void* library = dlopen(name, RTLD_NOW | loaded)) return library;
    }
  }
  return nullptr;
}

/// A function of the library, which throws if it fails.
template <class... Args>
struct Function {
  Function(void* library, const char* symbol)
      : name(symbol), address(reinterpret_cast<int (*)(Args...)>(dlsym(library, symbol))) {}

  void operator()(Args... args) const {
    if (const int status = address(args...); status != 0)
      throw DeviceError(std::string(name) + " failed with status " + std::to_string(status));
  }

  const char* name;
  int (*address)(Args...);
};

struct Library {
  void* file;
  Function<void**> create{file, "cublasLtCreate"};
  Function<void**, int, cudaDataType> create_operation{file, "cublasLtMatmulDescCreate"};
  Function<void*, int, const void*, std::size_t> set_operation{file,
                                                               "cublasLtMatmulDescSetAttribute"};
  Function<void*> destroy_operation{file, "cublasLtMatmulDescDestroy"};
  Function<void**, cudaDataType, std::uint64_t, std::uint64_t, std::int64_t> create_layout{
      file, "cublasLtMatrixLayoutCreate"};
  Function<void*, int, const void*, std::size_t> set_layout{file,
                                                            "cublasLtMatrixLayoutSetAttribute"};
  Function<void*> destroy_layout{file, "cublasLtMatrixLayoutDestroy"};
  // The handle, the operation, alpha, A, B, beta, C, D (each with its layout), the algorithm, the
  // workspace and the stream.
  Function<void*, void*, const void*, const void*, void*, const void*, void*, const void*,
           const void*, void*, void*, void*, const void*, void*, std::size_t, void*>
      matmul{file, "cublasLtMatmul"};
};

struct Session {
  Library library;
  void* handle = nullptr;
};

/// The current device's. Handles are never destroyed, as CUDA may be gone before they are.
const Session& session(const char* operation) {
  static std::mutex mutex;
  static std::map<int, Session> sessions;
  int device = 0;
  check(cudaGetDevice(&device));
  const std::scoped_lock lock(mutex);
  if (const auto found = sessions.find(device); found != sessions.end()) return found->second;
  void* file = open_library();
  if (file == nullptr) {
    throw DeviceError(std::string(operation) +
                      " needs cuBLAS on this GPU, but libcublasLt.so was not found: pip install "
                      "nvidia-cublas (nvidia-cublas-cu12 for CUDA 12), or add its folder to "
                      "LD_LIBRARY_PATH");
  }
  Session made{{file}};
  made.library.create(&made.handle);
  return sessions.emplace(device, made).first->second;
}

using Descriptor = std::unique_ptr<void, int (*)(void*)>;

/// cuBLAS is column-major, so it sees the transpose of what is stored.
Descriptor describe(const Library& library, const Tensor& stack) {
  const Tensor stored = is_transposed(stack) ? transposed(stack) : stack;
  const int size = size_of(stack.dtype);
  void* layout = nullptr;
  const cudaDataType type = size == 8 ? CUDA_R_64F : size == 4 ? CUDA_R_32F : CUDA_R_16F;
  library.create_layout(&layout, type, stored.shape[2], stored.shape[1], stored.strides[1] / size);
  Descriptor owner(layout, library.destroy_layout.address);
  const auto count = static_cast<std::int32_t>(stack.shape[0]);
  const std::int64_t stride = stack.strides[0] / size;
  library.set_layout(layout, kBatchCount, &count, sizeof count);
  library.set_layout(layout, kBatchStride, &stride, sizeof stride);
  return owner;
}

/// As `out` is seen transposed, the factors change places.
template <class Real>
void multiply(const Session& session, const Product& p, void* stream) {
  const Library& library = session.library;
  constexpr bool kWide = sizeof(Real) == 8;
  void* operation = nullptr;
  library.create_operation(&operation, kWide ? kComputeFloat64 : kComputeFloat32,
                           kWide ? CUDA_R_64F : CUDA_R_32F);
  const Descriptor owner(operation, library.destroy_operation.address);
  const std::int32_t yes = 1;
  library.set_operation(operation, is_transposed(p.right) ? kTransposeA : kTransposeB, &yes,
                        sizeof yes);
  const Descriptor a = describe(library, p.right), b = describe(library, p.left);
  const Descriptor out = describe(library, p.out);
  const Real alpha = p.alpha, beta = p.beta;
  library.matmul(session.handle, operation, &alpha, p.right.data, a.get(), p.left.data, b.get(),
                 &beta, p.addend.value_or(p.out).data, out.get(), p.out.data, out.get(), nullptr,
                 nullptr, 0, stream);
}

}  // namespace

void prepare_cublas(const char* operation) { session(operation); }

void multiply_with_cublas(const Product& product, void* stream) {
  const auto in_dtype = product.out.dtype == DType::float64 ? multiply<double> : multiply<float>;
  in_dtype(session("a product"), product, stream);
}

}  // namespace optimcore::detail::cuda
