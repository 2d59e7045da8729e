#include "products/products.h"

#include <cstdlib>
#include <cstring>

#include "backend/cpu/threads.h"
#include "core/layout.h"
#include "products/cpu/int16.h"
#include "products/cuda/multiply.h"

namespace optimcore::detail {
namespace {

/// The variable lets a Hopper GPU test the path that all others take.
[[maybe_unused]] bool is_cublas_forced() {
  const char* value = std::getenv("OPTIMCORE_CUBLAS_ONLY");
  return value != nullptr && std::string_view(value) == "1";
}

/// A BLAS has no product for two factors whose result happens to be symmetric, so we compute the
/// lower triangle in strips of this many columns, and mirror it. That takes about 0.6 of the time.
constexpr std::int64_t kStrip = 128, kCublasStrip = 512;

/// At most `count` indices of one axis, from `first` on.
Tensor narrow(Tensor stack, int axis, std::int64_t first, std::int64_t count) {
  stack.data = static_cast<char*>(stack.data) + first * stack.strides[axis];
  stack.shape[axis] = std::min(count, stack.shape[axis] - first);
  return stack;
}

/// The part of a symmetric product that has `width` columns from `first` on, from the diagonal
/// down.
Product strip_of(Product p, std::int64_t first, std::int64_t width) {
  const std::int64_t side = p.out.shape[1];
  const auto part = [&](const Tensor& whole) {
    return narrow(narrow(whole, 1, first, side), 2, first, width);
  };
  if (p.addend) p.addend = part(*p.addend);
  p.out = part(p.out);
  p.left = narrow(p.left, 1, first, side);
  p.right = narrow(p.right, 2, first, width);
  p.symmetric = false;
  return p;
}

/// Fills in what lies above the strips. The matrices are row-major.
template <class T>
void mirror(const Tensor& stack, int threads) {
  constexpr std::int64_t kBand = 16;  // Rows that are read together, a cache line at a time.
  const std::int64_t side = stack.shape[1], bands = ceil_div(side, kBand);
  cpu::parallel_for(stack.shape[0] * bands, {threads, stack.size()}, [&](auto begin, auto end) {
    for (std::int64_t band = begin; band < end; ++band) {
      T* m = static_cast<T*>(narrow(stack, 0, band / bands, 1).data);
      const std::int64_t first = band % bands * kBand;
      for (std::int64_t column = (first / kStrip + 1) * kStrip; column < side; ++column) {
        for (std::int64_t row = first; row < first + kBand; ++row)
          m[row * side + column] = m[column * side + row];
      }
    }
  });
}

void multiply_on_cpu(const Product& p, const Backend& backend) {
  if constexpr (cpu::kInt16IsBuilt) {
    if (p.rounded_factors != nullptr && cpu::has_int16_products())
      return cpu::multiply_in_int16(p, backend.threads());
  }
  const std::int64_t side = p.out.shape[1];
  if (p.addend) std::memcpy(p.out.data, p.addend->data, p.out.shape[0] * p.out.strides[0]);
  if (!p.symmetric || side < 2 * kStrip) return backend.context().multiply(p);
  for (std::int64_t first = 0; first < side; first += kStrip)
    backend.context().multiply(strip_of(p, first, kStrip));
  (p.out.dtype == DType::float64 ? mirror<double> : mirror<float>)(p.out, backend.threads());
}

/// The strips depend on the side alone, so a matrix gets the same bits in any batch.
[[maybe_unused]] void multiply_on_other_gpus(const Product& p, void* stream) {
  if constexpr (cuda::kBuilt) {
    const std::int64_t side = p.out.shape[1];
    if (!p.symmetric || side < 2 * kCublasStrip) return cuda::multiply_with_cublas(p, stream);
    for (std::int64_t first = 0; first < side; first += kCublasStrip)
      cuda::multiply_with_cublas(strip_of(p, first, kCublasStrip), stream);
    cuda::mirror(p.out, kCublasStrip, stream);
  }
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
  }
  for (const Product& product : products) {
    backend_->is_cuda() ? multiply_on_other_gpus(product, backend_->stream())
                        : multiply_on_cpu(product, *backend_);
  }
}

}  // namespace optimcore::detail
