// Trains a group norm layer, with SiLU, to imitate another. Run it with `cuda` to use a GPU.
#include <optimcore/optimcore.h>

#include <cstdio>
#include <deque>
#include <random>
#include <string_view>

#ifdef WITH_CUDA
#include <cuda_runtime_api.h>
#endif

namespace oc = optimcore;

namespace {

/// Owns float32 arrays on one device.
class Arrays {
 public:
  explicit Arrays(oc::Device device) : device_(device) {}

  /// Filled with normal noise around `mean`.
  oc::Tensor make(const oc::Dims& shape, float mean = 0, float deviation = 0) {
    oc::Tensor tensor = oc::view(static_cast<void*>(nullptr), oc::DType::float32, shape, device_);
    std::vector<float>& values = host_.emplace_back(tensor.size());
    for (float& value : values)
      value = mean + deviation * std::normal_distribution<float>()(random_);
    tensor.data = values.data();
#ifdef WITH_CUDA
    if (device_.is_cuda()) {
      if (cudaMalloc(&tensor.data, 4 * values.size()) != cudaSuccess) throw std::bad_alloc();
      gpu_.emplace_back(tensor.data, cudaFree);
      cudaMemcpy(tensor.data, values.data(), 4 * values.size(), cudaMemcpyDefault);
    }
#endif
    return tensor;
  }

  float read(const oc::Tensor& scalar) const {
    float value = 0;
#ifdef WITH_CUDA
    if (device_.is_cuda()) cudaMemcpy(&value, scalar.data, sizeof value, cudaMemcpyDefault);
#endif
    return device_.is_cuda() ? value : *static_cast<const float*>(scalar.data);
  }

 private:
  oc::Device device_;
  std::mt19937 random_{std::random_device()()};
  std::deque<std::vector<float>> host_;
  std::vector<std::shared_ptr<void>> gpu_;
};

bool train(oc::Device device) {
  Arrays arrays(device);
  const oc::Dims shape = {8, 32, 16, 16};
  const oc::Tensor x = arrays.make(shape, 3, 2), target = arrays.make(shape),
                   error = arrays.make(shape), norm = arrays.make({});
  const oc::GroupStatistics statistics{arrays.make({8, 4}), arrays.make({8, 4})};
  oc::GroupNormOptions layer{.num_groups = 4,
                             .weight = arrays.make({32}, 2, 0.3F),
                             .bias = arrays.make({32}, 0, 0.5F),
                             .activation = oc::Activation::silu};
  oc::group_norm(x, target, layer);
  oc::scale({&target, 1}, {&target, 1}, -1);

  const std::vector weights = {arrays.make({32}, 1), arrays.make({32})};
  const std::vector grads = {arrays.make({32}), arrays.make({32})};
  layer.weight = weights[0];
  layer.bias = weights[1];
  oc::AdamW optimizer(weights, {.weight_decay = 0});
  constexpr int kSteps = 300;
  for (int step = 0; step <= kSteps; ++step) {
    oc::group_norm(x, error, layer, statistics);
    oc::accumulate_grads({&target, 1}, {&error, 1});  // The gradient of half the squared error.
    oc::group_norm_backward(error, x, statistics, {.dweight = grads[0], .dbias = grads[1]}, layer);
    optimizer.options().lr = 0.05 * (kSteps - step) / kSteps;
    optimizer.step(grads, {.max_grad_norm = 100});
    if (step % 100 != 0) continue;
    oc::global_norm({&error, 1}, norm);
    std::printf("step %3d: error %.5f\n", step, arrays.read(norm));
  }
  return arrays.read(norm) < 0.1;
}

}  // namespace

int main(int argc, char** argv) try {
  const bool on_gpu = argc > 1 && std::string_view(argv[1]) == "cuda";
  return train(on_gpu ? oc::Device::cuda() : oc::Device::cpu()) ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
