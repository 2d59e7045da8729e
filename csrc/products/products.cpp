#include "products/products.h"

#include <cstdlib>
#include <cstring>

#include "products/cuda/multiply.h"

namespace optimcore::detail {
namespace {

/// The variable lets a Hopper GPU test the path that all others take.
[[maybe_unused]] bool is_cublas_forced() {
  const char* value = std::getenv("OPTIMCORE_CUBLAS_ONLY");
  return value != nullptr && std::string_view(value) == "1";
}

}  // namespace

Multiplier::Multiplier(const Checker& check, const Backend& backend, DType dtype)
    : backend_(&backend) {
  const bool on_cuda = backend.on_cuda([&](auto /*stream*/) {
    if constexpr (cuda::kBuilt) {
      on_hopper_ = dtype == DType::float16 && !is_cublas_forced() && cuda::prepare_hopper();
      if (!on_hopper_) cuda::prepare_cublas(check.operation());
    }
  });
  if (!on_cuda && !backend.context().multiply)
    check.fail({"context.multiply"}, "must be set on the CPU, to a call of your BLAS's gemm");
}

void Multiplier::operator()(std::span<const Product> products) const {
  if constexpr (cuda::kBuilt) {
    if (on_hopper_) return cuda::multiply_on_hopper(products, backend_->stream());
    if (backend_->is_cuda()) return cuda::multiply_with_cublas(products, backend_->stream());
  }
  for (const Product& product : products) {
    const Tensor& out = product.out;
    if (product.addend) std::memcpy(out.data, product.addend->data, out.shape[0] * out.strides[0]);
    backend_->context().multiply(product);
  }
}

}  // namespace optimcore::detail
