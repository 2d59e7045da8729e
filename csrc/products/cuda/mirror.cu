// Completes symmetric matrices of which cuBLAS has computed the lower triangle, in strips.
#include "backend/cuda/launch.cuh"
#include "core/layout.h"
#include "products/cuda/multiply.h"

namespace optimcore::detail::cuda {
namespace {

/// A block transposes a square of this side, which divides a strip's width.
constexpr int kSquare = 64, kRowsAtOnce = kThreads / kSquare;

/// Strides are in elements. There is a block for every square, and those in a strip do nothing.
template <class Bits>
__global__ void mirror_squares(Bits* data, std::int64_t matrix_stride, std::int64_t row_stride,
                               int side, int strip) {
  __shared__ Bits square[kSquare][kSquare + 1 + (sizeof(Bits) == 2)];  // No two rows share a bank.
  const unsigned across = (side - 1) / kSquare + 1;
  const int top = blockIdx.x / across % across * kSquare, left = blockIdx.x % across * kSquare;
  if (left / strip <= top / strip) return;
  Bits* matrix = data + blockIdx.x / across / across * matrix_stride;
  const int x = threadIdx.x % kSquare, first = threadIdx.x / kSquare;
#pragma unroll
  for (int i = 0; i < kSquare / kRowsAtOnce; ++i) {
    const int y = first + i * kRowsAtOnce;
    square[y][x] = matrix[::min(left + y, side - 1) * row_stride + top + x];
  }
  __syncthreads();
  if (left + x >= side) return;
#pragma unroll
  for (int i = 0; i < kSquare / kRowsAtOnce; ++i) {
    const int y = first + i * kRowsAtOnce;
    matrix[(top + y) * row_stride + left + x] = square[x][y];
  }
}

template <class Bits>
void mirror_as(const Tensor& stack, std::int64_t strip, void* stream) {
  constexpr std::int64_t kSize = sizeof(Bits);
  const std::int64_t across = ceil_div(stack.shape[1], kSquare);
  const Grid grid{static_cast<unsigned>(stack.shape[0] * across * across), stream};
  launch(mirror_squares<Bits>, grid, static_cast<Bits*>(stack.data), stack.strides[0] / kSize,
         stack.strides[1] / kSize, stack.shape[1], strip);
}

}  // namespace

void mirror(const Tensor& stack, std::int64_t strip, void* stream) {
  if (stack.dtype == DType::float64) return mirror_as<std::uint64_t>(stack, strip, stream);
  if (stack.dtype == DType::float32) return mirror_as<std::uint32_t>(stack, strip, stream);
  mirror_as<std::uint16_t>(stack, strip, stream);
}

}  // namespace optimcore::detail::cuda
