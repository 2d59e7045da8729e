#include "device.h"

using namespace test;

// Every buffer is an allocation of its exact size, which lets a memory checker see any overrun.
TEST_CASE("int8 state and the average at ragged lengths") {
  for (const std::int64_t size : {1, 31, 36, 132, 8200, 8227}) {
    const Array<float> value{std::vector<float>(size, 1)}, grad{std::vector<float>(size, 2)};
    const Array<float> average(value.values());
    const Array<std::int8_t> codes{std::vector<std::int8_t>(size)};
    const std::int64_t blocks = (size + oc::kStateBlock - 1) / oc::kStateBlock;
    const Array<std::int16_t> scales{std::vector<std::int16_t>(blocks)};
    const Array<std::int64_t> count{0};
    const oc::Parameter param{
        .value = value.view(),
        .grad = grad.view(),
        .moments = {oc::view(codes.data(), oc::DType::int8, {size}, device())},
        .step = count.data(),
        .scales = {oc::view(scales.data(), oc::DType::int16, {blocks}, device())},
        .ema = average.view()};
    const oc::SGDOptions options{
        .lr = 1,
        .momentum = 0.5,
        .storage = {.state_dtype = oc::StateDType::int8, .ema_decay = 0.5}};
    // The momentum is 2 and then 3, which both have codes.
    oc::step({&param, 1}, options);
    oc::step({&param, 1}, options);
    oc::step({&param, 1}, options, {.skip_if = 1.0});
    CHECK(near(value, std::vector(size, -4.0)));
    CHECK(near(average, std::vector(size, -2.0)));
  }
}

// On a GPU the longer lengths pass through the staging buffers, and the last in several pieces.
TEST_CASE("offloaded state gives the same bits") {
  for (const std::int64_t size : {37, (1 << 18) + 8, 3'000'013}) {
    std::vector<float> values(size);
    for (std::int64_t i = 0; i < size; ++i) values[i] = std::sin(static_cast<float>(i));
    const auto train = [&](oc::Offload offload) {
      const Array<float> weight(values), grad(values);
      const oc::Storage storage{
          .state_dtype = oc::StateDType::int8, .ema_decay = 0.5, .offload = offload};
      oc::AdamW optimizer(std::vector{weight.view()}, {.lr = 0.1, .storage = storage});
      for (int step = 0; step < 2; ++step) optimizer.step(std::vector{grad.view()});
      const oc::Tensor average = optimizer.parameters()[0].ema.value_or(oc::Tensor{});
      CHECK(average.device == (offload == oc::Offload::none ? device() : oc::Device::cpu()));
      std::vector<float> found = weight.values();
      found.resize(2 * size);
      copy(found.data() + size, average.data, size * sizeof(float));
      return found;
    };
    CHECK(train(oc::Offload::state) == train(oc::Offload::none));
  }
}

TEST_CASE("offloaded state must be pinned") {
  if (!device().is_cuda()) return;
  const Weight weight({1}, {1});
  const oc::Parameter param = weight.parameter();
  const oc::AdamWOptions options{.storage = {.offload = oc::Offload::state}};
  CHECK(throws<oc::ValueError>("pinned host memory", [&] { oc::step({&param, 1}, options); }));
}
