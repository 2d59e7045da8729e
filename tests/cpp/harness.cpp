#include "harness.h"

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

auto& tests() {
  static std::vector<std::pair<const char*, void (*)()>> all;
  return all;
}

int run_all(bool on_cuda) {
  try {
    oc::cpu_isa();
    if (on_cuda && !oc::cuda_available()) throw std::runtime_error(oc::cuda_status().problem);
  } catch (const std::exception& reason) {
    std::printf("skipped: %s\n", reason.what());
    return kSkipped;
  }
  chosen = on_cuda ? oc::Device::cuda() : oc::Device::cpu();
  std::size_t failed = 0;
  for (const auto& [name, run] : tests()) {
    try {
      run();
    } catch (const std::exception& error) {
      std::printf("%s: %s\n", name, error.what());
      ++failed;
    }
  }
  std::printf("%zu passed, %zu failed\n", tests().size() - failed, failed);
  return failed == 0 ? 0 : 1;
}

}  // namespace

bool add(const char* name, void (*run)()) noexcept {
  tests().emplace_back(name, run);
  return true;
}

oc::Device device() { return chosen; }

std::shared_ptr<void> allocate(std::size_t bytes) {
#if OPTIMCORE_WITH_CUDA
  if (chosen.is_cuda()) {
    void* data = nullptr;
    CHECK(cudaMalloc(&data, bytes) == cudaSuccess);
    return {data, cudaFree};
  }
#endif
  return {std::malloc(bytes), std::free};
}

void copy(void* to, const void* from, std::size_t bytes) {
#if OPTIMCORE_WITH_CUDA
  if (chosen.is_cuda()) {
    CHECK(cudaMemcpy(to, from, bytes, cudaMemcpyDefault) == cudaSuccess);
    return;
  }
#endif
  std::memcpy(to, from, bytes);
}

oc::Context with_other_rank(const std::vector<double>& totals) {
  oc::Context context;
  context.reduce = [totals](const oc::Totals& mine) {
    std::vector<double> values(mine.tensors * mine.per_tensor);
    CHECK(values.size() == totals.size() && mine.combine == oc::Totals::Combine::sum);
    copy(values.data(), mine.values, values.size() * sizeof(double));
    for (std::size_t i = 0; i < values.size(); ++i) values[i] += totals[i];
    copy(mine.values, values.data(), values.size() * sizeof(double));
  };
  return context;
}

}  // namespace test

int main(int argc, char** argv) {
  return test::run_all(argc > 1 && std::strcmp(argv[1], "cuda") == 0);
}
