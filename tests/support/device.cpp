#define DOCTEST_CONFIG_IMPLEMENT
#include "device.h"

#include <cstdio>
#include <cstdlib>
#include <cstring>

#if OPTIMCORE_WITH_CUDA
#include <cuda_runtime_api.h>
#endif

namespace test {
namespace {

constexpr int kSkipped = 77;
oc::Device chosen;

template <class T>
void multiply(const oc::MatrixProduct& product) {
  const auto at = [](const oc::Tensor& stack, auto matrix, auto row, auto column) -> T& {
    const auto& s = stack.strides;
    return static_cast<T*>(stack.data)[(matrix * s[0] + row * s[1] + column * s[2]) / sizeof(T)];
  };
  const auto& [out, left, right, alpha, beta, symmetric] = product;
  for (std::int64_t i = 0; i < out.size(); ++i) {
    const std::int64_t rows = out.shape[1], columns = out.shape[2];
    const std::int64_t m = i / (rows * columns), r = i / columns % rows, c = i % columns;
    double sum = 0;
    for (std::int64_t k = 0; k < left.shape[2]; ++k) sum += at(left, m, r, k) * at(right, m, k, c);
    at(out, m, r, c) = alpha * sum + (beta != 0 ? beta * at(out, m, r, c) : 0);
  }
}

}  // namespace

oc::Device device() { return chosen; }

std::shared_ptr<void> allocate(std::size_t bytes) {
#if OPTIMCORE_WITH_CUDA
  if (chosen.is_cuda()) {
    void* data = nullptr;
    REQUIRE(cudaMalloc(&data, bytes) == cudaSuccess);
    return {data, cudaFree};
  }
#endif
  return {std::malloc(bytes), std::free};
}

void copy(void* to, const void* from, std::size_t bytes) {
#if OPTIMCORE_WITH_CUDA
  if (chosen.is_cuda()) {
    REQUIRE(cudaMemcpy(to, from, bytes, cudaMemcpyDefault) == cudaSuccess);
    return;
  }
#endif
  std::memcpy(to, from, bytes);
}

oc::Context with_products() {
  oc::Context context;
  context.multiply = [](const oc::MatrixProduct& product) {
    (product.out.dtype == oc::DType::float64 ? multiply<double> : multiply<float>)(product);
  };
  return context;
}

oc::Context with_other_rank(const std::vector<double>& totals) {
  oc::Context context;
  context.reduce = [totals](const oc::Totals& mine) {
    std::vector<double> values(mine.tensors * mine.per_tensor);
    REQUIRE(values.size() == totals.size());
    CHECK(mine.combine == oc::Totals::Combine::sum);
    copy(values.data(), mine.values, values.size() * sizeof(double));
    for (std::size_t i = 0; i < values.size(); ++i) values[i] += totals[i];
    copy(mine.values, values.data(), values.size() * sizeof(double));
  };
  return context;
}

}  // namespace test

/// The first argument is "cpu" or "cuda". doctest's own options may follow.
int main(int argc, char** argv) {
  const bool on_cuda = argc > 1 && std::strcmp(argv[1], "cuda") == 0;
  try {
    optimcore::cpu_isa();
    if (on_cuda && !optimcore::cuda_available())
      throw std::runtime_error(optimcore::cuda_status().problem);
  } catch (const std::exception& reason) {
    std::printf("skipped: %s\n", reason.what());
    return test::kSkipped;
  }
  if (on_cuda) test::chosen = optimcore::Device::cuda();
  return doctest::Context(argc, argv).run();
}
