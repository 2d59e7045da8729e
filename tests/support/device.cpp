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
