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
