// A `Context::multiply` that calls a Fortran BLAS, such as the one that SciPy brings along with
// JAX.
#pragma once

#include <atomic>

#include "optimcore/context.h"
#include "optimcore/errors.h"

namespace optimcore::detail {

template <class T>
using Gemm = void (*)(const char* transpose_a, const char* transpose_b, const int* m, const int* n,
                      const int* k, const T* alpha, const T* a, const int* lda, const T* b,
                      const int* ldb, const T* beta, T* c, const int* ldc);

template <class T>
inline std::atomic<Gemm<T>> gemm = nullptr;

/// Fortran sees each row-major matrix as its transpose, so it computes outᵀ = rightᵀ leftᵀ.
template <class T>
void multiply_in(const MatrixProduct& p) {
  struct Factor {
    char transpose;
    int leading;
  };
  const auto describe = [](const Tensor& x) {
    constexpr std::int64_t kSize = sizeof(T);
    const bool by_rows =
        x.strides[2] == kSize && (x.shape[1] == 1 || x.strides[1] >= x.shape[2] * kSize);
    const std::int64_t least = x.shape[by_rows ? 2 : 1];
    return Factor{by_rows ? 'N' : 'T',
                  static_cast<int>(std::max(x.strides[by_rows ? 1 : 2] / kSize, least))};
  };
  const Factor left = describe(p.left), right = describe(p.right), out = describe(p.out);
  const auto m = static_cast<int>(p.out.shape[2]), n = static_cast<int>(p.out.shape[1]),
             k = static_cast<int>(p.left.shape[2]);
  const auto alpha = static_cast<T>(p.alpha), beta = static_cast<T>(p.beta);
  for (std::int64_t i = 0; i < p.out.shape[0]; ++i) {
    const auto matrix = [i](const Tensor& x) {
      return reinterpret_cast<T*>(static_cast<char*>(x.data) + i * x.strides[0]);
    };
    gemm<T>.load()(&right.transpose, &left.transpose, &m, &n, &k, &alpha, matrix(p.right),
                   &right.leading, matrix(p.left), &left.leading, &beta, matrix(p.out),
                   &out.leading);
  }
}

inline void multiply_with_blas(const MatrixProduct& product) {
  if (gemm<float> == nullptr) throw ValueError("Muon has no BLAS: call optimcore.jax.muon first");
  (product.out.dtype == DType::float64 ? multiply_in<double> : multiply_in<float>)(product);
}

}  // namespace optimcore::detail
