#include "device.h"

using namespace test;

TEST_CASE("adafactor recovers the second moments of a rank-one gradient") {
  // Each element's direction is then its gradient's sign.
  const auto check = [](const oc::Dims& shape, const auto& options) {
    const std::int64_t columns = shape[shape.size() - 1];
    std::vector<float> gradient(oc::view(static_cast<void*>(nullptr), {}, shape).size());
    const Array<float> weight(std::vector<float>(gradient.size(), 1));
    std::vector<double> expected;
    for (std::int64_t i = 0; i < std::ssize(gradient); ++i) {
      gradient[i] = static_cast<float>((1 + i / columns % 5) * (2 * (i % columns % 4) - 3));
      expected.push_back(gradient[i] > 0 ? 0.75 : 1.25);
    }
    const Array<float> grad(gradient);
    oc::Optimizer(std::span<const oc::Tensor>(std::vector{weight.view(shape)}), options)
        .step(std::vector{grad.view(shape)});
    CHECK(near(weight, expected));
  };
  for (const oc::Dims& shape : {oc::Dims{7}, {5, 3, 3}, {2, 140, 260}, {300, 8}, {19, 67}}) {
    check(shape, oc::AdafactorOptions{.lr = 0.25});
    check(shape,
          oc::TransformersAdafactorOptions{.lr = 0.5,
                                           .beta1 = 0.5,
                                           .relative_step = false,
                                           .storage = {.state_dtype = oc::StateDType::int8}});
  }
}

TEST_CASE("prodigy keeps its estimate in the group state") {
  const Array<float> weight{0, 0, 0}, grad{1, 1, 1};
  const oc::ProdigyOptions options{.betas = {0, 0}, .beta3 = 1, .d0 = 1, .d_coef = 6, .slice_p = 2};
  oc::Prodigy optimizer(std::vector{weight.view()}, options);
  for (int step = 0; step < 3; ++step) optimizer.step(std::vector{grad.view()});
  const double last = 6.0 * (1 + 9 * 4) / (1 + 1 + 9);  // Each step moves by its new d: 1, 3, this.
  CHECK(near(weight, std::vector(3, -4 - last)));
  double d = 0;
  copy(&d, optimizer.group_state()->data, sizeof d);
  CHECK(d == doctest::Approx(last));
  CHECK(std::string(oc::state_spec(options, oc::DType::float32).group_scalars.at(0).name) == "d");

  std::vector params(optimizer.parameters().begin(), optimizer.parameters().end());
  CHECK(throws<oc::ValueError>("group_state is needed", [&] { oc::step(params, options); }));
  CHECK(throws<oc::TypeError>("group_state must be float64",
                              [&] { oc::step(params, options, {.group_state = grad.view()}); }));
}

TEST_CASE("schedule-free adamw switches between its two points") {
  const Array<float> weight{0}, grad{1};
  oc::AdamWScheduleFree optimizer(std::vector{weight.view()}, {.lr = 1, .betas = {0.5, 0.9}});
  for (int step = 0; step < 3; ++step) optimizer.step(std::vector{grad.view()});
  optimizer.eval();
  CHECK(throws<oc::ValueError>("call train()", [&] { optimizer.step(std::vector{grad.view()}); }));
  CHECK(near(weight, {-2}));
  optimizer.train();
  CHECK(near(weight, {-2.5}));
  optimizer.step(std::vector{grad.view()});
  CHECK(near(weight, {-3.25}));
}

TEST_CASE("ademamix adds its slow average") {
  const Array<float> weight{0}, grad{1};
  oc::AdEMAMix(std::vector{weight.view()}, {.lr = 1, .betas = {0.9, 0.9, 0.5}, .t_alpha = 2})
      .step(std::vector{grad.view()});
  CHECK(near(weight, {-2.25}));
}
