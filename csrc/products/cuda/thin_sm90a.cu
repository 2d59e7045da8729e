// Products of matrices with a very short side, such as LoRA's. They would fill a sliver of the main
// kernel's tiles, and are bound by memory, so warps load their `mma` fragments straight from it.
#include <cuda_fp16.h>

#include <algorithm>

#include "backend/cuda/launch.cuh"
#include "backend/scalars.h"
#include "core/layout.h"
#include "products/cuda/multiply.h"

namespace optimcore::detail::cuda {
namespace {

/// A warp computes a tile of the result, which is 2 × 2 fragments. Of a fragment each lane holds
/// two neighbours in a row.
constexpr int kFragment = 8, kTileSide = 2 * kFragment;

/// A deep product has one tile for each matrix, and this many warps share its depth. Each has this
/// many loads of a fragment's depth in flight.
constexpr int kDeepWarps = 32, kDeepLoads = 4;

/// A stack as it is stored.
struct Stack {
  __half* data;
  std::int64_t matrix_stride;
  int row_stride, rows, columns;

  static Stack of(const Tensor& stack) {
    const Tensor t = is_transposed(stack) ? transposed(stack) : stack;
    return {static_cast<__half*>(t.data), t.strides[0] / 2, static_cast<int>(t.strides[1] / 2),
            static_cast<int>(t.shape[1]), static_cast<int>(t.shape[2])};
  }

  /// This lane's pair of the fragment that starts here, and how many of the two exist.
  OPTIMCORE_DEVICE_INLINE std::pair<__half*, int> pair(int matrix, int row, int column) const {
    row += threadIdx.x % 32 / 4;
    column += threadIdx.x % 4 * 2;
    return {data + matrix * matrix_stride + std::int64_t{row} * row_stride + column,
            row < rows ? columns - column : 0};
  }
  /// Zero beyond the edges.
  OPTIMCORE_DEVICE_INLINE unsigned load(int matrix, int row, int column) const {
    const auto [at, count] = pair(matrix, row, column);
    unsigned both = 0;
    unsigned short last = 0;
    if (count > 1) both = *reinterpret_cast<const unsigned*>(at);
    if (count == 1) last = *reinterpret_cast<const unsigned short*>(at);
    return both | last;
  }
  OPTIMCORE_DEVICE_INLINE void store(int matrix, int row, int column, __half2 values) const {
    const auto [at, count] = pair(matrix, row, column);
    if (count > 1) *reinterpret_cast<__half2*>(at) = values;
    if (count == 1) *at = values.x;
  }
};

struct ThinProduct {
  Stack left, right, addend, out;  ///< An absent addend has no rows.
  int matrices, depth;
  unsigned tiles_per_matrix;
  float alpha, beta;
};

OPTIMCORE_DEVICE_INLINE void transpose(unsigned& fragment) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(fragment));
}

/// Adds the product of two fragments of `left`, one above the other, and one of `right`.
OPTIMCORE_DEVICE_INLINE void accumulate(float4& sums, const unsigned (&left)[2], unsigned right) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
      "{%0, %1, %2, %3};"
      : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)
      : "r"(left[0]), "r"(left[1]), "r"(right));
}

/// Leaves the whole block's sums with its first warp, in a fixed order.
OPTIMCORE_DEVICE_INLINE void add_across_warps(float4 (&sums)[2]) {
  __shared__ float4 parts[2][kDeepWarps * 32];
  for (int half = 0; half < 2; ++half) parts[half][threadIdx.x] = sums[half];
  __syncthreads();
  if (threadIdx.x >= 32) return;
  for (int warp = 1; warp < kDeepWarps; ++warp) {
    for (int half = 0; half < 2; ++half) {
      const float4 a = sums[half], b = parts[half][warp * 32 + threadIdx.x];
      sums[half] = {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
    }
  }
}

/// With `kDepthMajor`, `left` is stored transposed. Otherwise `right` is.
template <bool kDeep, bool kDepthMajor>
__global__ void __launch_bounds__(kDeep ? kDeepWarps * 32 : kThreads)
    multiply_thin(const __grid_constant__ ThinProduct p) {
  constexpr int kLoads = kDeep ? kDeepLoads : 2, kWarps = kDeep ? kDeepWarps : 1;
  const int warp = threadIdx.x / 32;
  const unsigned tile = kDeep ? blockIdx.x : blockIdx.x * (kThreads / 32) + warp;
  const int matrix = tile / p.tiles_per_matrix, along = tile % p.tiles_per_matrix * kTileSide;
  const int row = p.out.rows > kTileSide ? along : 0, column = along - row;
  await_previous_grid();
  if (matrix >= p.matrices) return;

  const auto load = [&](const Stack& factor, int across, int depth) {
    return kDepthMajor ? factor.load(matrix, depth, across) : factor.load(matrix, across, depth);
  };
  float4 sums[2] = {};
  constexpr int kStep = kLoads * kFragment;
  for (int depth = kDeep ? warp * kStep : 0; depth < p.depth; depth += kWarps * kStep) {
    unsigned left[kLoads][2], right[kLoads][2];
    OPTIMCORE_UNROLL
    for (int i = 0; i < 2 * kLoads; ++i) {
      left[i / 2][i % 2] = load(p.left, row + i % 2 * kFragment, depth + i / 2 * kFragment);
      right[i / 2][i % 2] = load(p.right, column + i % 2 * kFragment, depth + i / 2 * kFragment);
    }
    OPTIMCORE_UNROLL
    for (int k = 0; k < kLoads; ++k) {
      for (int half = 0; kDepthMajor && half < 2; ++half) {
        transpose(left[k][half]);
        transpose(right[k][half]);
      }
      for (int half = 0; half < 2; ++half) accumulate(sums[half], left[k], right[k][half]);
    }
  }
  if constexpr (kDeep) {
    add_across_warps(sums);
    if (warp > 0) return;
  }

  OPTIMCORE_UNROLL
  for (int i = 0; i < 4; ++i) {
    const int r = row + i / 2 * kFragment, c = column + i % 2 * kFragment;
    const float4 both = sums[i % 2];
    const float2 sum = i < 2 ? float2{both.x, both.y} : float2{both.z, both.w};
    const unsigned pair = p.addend.load(matrix, r, c);
    const float2 addend = __half22float2(reinterpret_cast<const __half2&>(pair));
    p.out.store(matrix, r, c,
                __floats2half2_rn(fmaf(p.alpha, sum.x, p.beta * addend.x),
                                  fmaf(p.alpha, sum.y, p.beta * addend.y)));
  }
}

}  // namespace

bool is_thin(const Product& product) {
  std::array sides = {product.out.shape[1], product.out.shape[2], product.left.shape[2]};
  std::ranges::sort(sides);
  return sides[1] <= kTileSide;
}

void multiply_thin_on_hopper(const Product& product, void* stream) {
  const Stack out = Stack::of(product.out);
  const ThinProduct p{Stack::of(product.left),
                      Stack::of(product.right),
                      product.addend ? Stack::of(*product.addend) : Stack{},
                      out,
                      static_cast<int>(product.out.shape[0]),
                      static_cast<int>(product.left.shape[2]),
                      static_cast<unsigned>(ceil_div(std::max(out.rows, out.columns), kTileSide)),
                      static_cast<float>(product.alpha),
                      static_cast<float>(product.beta)};
  const bool deep = p.depth > kTileSide, depth_major = is_transposed(product.left);
  const auto kernel =
      deep ? (depth_major ? multiply_thin<true, true> : multiply_thin<true, false>)
           : (depth_major ? multiply_thin<false, true> : multiply_thin<false, false>);
  const unsigned tiles = p.matrices * p.tiles_per_matrix;
  launch(kernel,
         {.blocks = deep ? tiles : static_cast<unsigned>(ceil_div(tiles, kThreads / 32)),
          .stream = stream,
          .dependent = capabilities_of(kernel).dependent_launch,
          .threads = deep ? kDeepWarps * 32U : kThreads},
         p);
}

}  // namespace optimcore::detail::cuda
