// Describing products to the kernel for Hopper, and launching it.
#include <algorithm>
#include <vector>

#include "backend/cuda/driver_api.cuh"
#include "core/layout.h"
#include "products/cuda/hopper_kernel.cuh"
#include "products/cuda/multiply.h"

namespace optimcore::detail::cuda {
namespace {

using namespace hopper;

/// Beyond this, it pays more to take a matrix's tiles together, while it is in the L2 cache.
constexpr int kFewWaves = 3;

CUtensorMap tensor_map(const Tensor& stack) {
  static const auto kEncode =
      driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  const Tensor stored = is_transposed(stack) ? transposed(stack) : stack;
  const auto unsigned_ = [](std::int64_t number) { return static_cast<cuuint64_t>(number); };
  const cuuint64_t shape[] = {unsigned_(stored.shape[2]), unsigned_(stored.shape[1]),
                              unsigned_(stored.shape[0])};
  const cuuint64_t strides[] = {unsigned_(stored.strides[1]), unsigned_(stored.strides[0])};
  const cuuint32_t box[] = {kBlock, kBlock, 1}, steps[] = {1, 1, 1};
  CUtensorMap map;
  const CUresult result =
      kEncode(&map, CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 3, stack.data, shape, strides, box, steps,
              CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
              CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS)
    throw DeviceError("CUDA: cuTensorMapEncodeTiled failed with error " + std::to_string(result));
  return map;
}

void add_problem(Problems& problems, Problem& p, const Product& product) {
  p.left = tensor_map(product.left);
  p.right = tensor_map(product.right);
  p.out = tensor_map(product.out);
  p.has_addend = product.addend.has_value();
  if (p.has_addend) p.addend = tensor_map(*product.addend);
  p.rows = product.out.shape[1];
  p.columns = product.out.shape[2];
  p.depth = product.left.shape[2];
  p.alpha = product.alpha;
  p.beta = product.beta;
  p.depth_major = is_transposed(product.left);
  p.symmetric = product.symmetric;
  p.tiles_down = ceil_div(p.rows, kTileSize);
  p.tiles_across = ceil_div(p.columns, kTileSize);
  p.tiles_per_matrix =
      p.symmetric ? p.tiles_down * (p.tiles_down + 1) / 2 : p.tiles_down * p.tiles_across;
  p.end_tile = problems.tiles += product.out.shape[0] * p.tiles_per_matrix;
}

/// How many of the kernel's clusters the current device runs at once: none unless it is a Hopper.
int resident_clusters() {
  thread_local std::map<int, int> known;
  int device = 0, clusters = 0;
  check(cudaGetDevice(&device));
  if (const auto found = known.find(device); found != known.end()) return found->second;
  if (current_gpu().major == 9) {
    check(cudaFuncSetAttribute(multiply_tiles, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               kSharedBytes));
    cudaLaunchAttribute size{.id = cudaLaunchAttributeClusterDimension};
    size.val.clusterDim = {kCluster, 1, 1};
    const cudaLaunchConfig_t config{kCluster, kBlockThreads, kSharedBytes, nullptr, &size, 1};
    check(cudaOccupancyMaxActiveClusters(&clusters, multiply_tiles, &config));
  }
  return known[device] = clusters;
}

}  // namespace

bool prepare_hopper() { return resident_clusters() > 0; }

void multiply_on_hopper(std::span<const Product> products, void* stream) {
  // The deepest tiles go first, so that short ones even out the end.
  std::vector<const Product*> order;
  for (const Product& product : products)
    is_thin(product) ? multiply_thin_on_hopper(product, stream) : order.push_back(&product);
  std::ranges::stable_sort(order, std::greater{}, [](auto* p) { return p->left.shape[2]; });
  const bool dependent = capabilities_of(multiply_tiles).dependent_launch;
  for (std::size_t next = 0; next < order.size();) {
    Problems problems{};
    for (int k = 0; k < Problems::kCapacity && next < order.size(); ++k)
      add_problem(problems, problems.list[k], *order[next++]);
    problems.evens_out = problems.tiles <= kFewWaves * resident_clusters();
    const unsigned blocks = kCluster * std::min(problems.tiles, resident_clusters());
    launch(multiply_tiles, {blocks, stream, kSharedBytes, dependent, kCluster, kBlockThreads},
           problems);
  }
}

}  // namespace optimcore::detail::cuda
