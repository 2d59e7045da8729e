#include "device.h"

using namespace test;

TEST_CASE("an owning optimizer steps resets and moves") {
  const Array<float> a{1, 2}, b{5}, grad{1, -1}, one{1};
  const std::vector weights = {a.view(), b.view()};
  const std::vector<std::size_t> membership = {0, 1};
  oc::SGD made(weights, {{.lr = 1, .momentum = 0.5}, {.lr = 2, .storage = {.ema_decay = 0.5}}},
               membership);
  made.step(std::vector{grad.view(), oc::Tensor{}});
  oc::SGD moved = std::move(made);
  moved.step(std::vector{grad.view(), one.view()});
  CHECK(near(a, {-1.5, 4.5}));
  CHECK(near(b, {3}));
  copy(one.data(), moved.parameters()[1].ema->data, sizeof(float));
  CHECK(near(one, {4}));

  moved.reset();
  moved.step(std::vector{grad.view(), oc::Tensor{}});
  std::int64_t count = 0;
  copy(&count, moved.step_count(), sizeof count);
  CHECK(near(a, {-2.5, 5.5}));
  CHECK(count == 1);

  moved.options(1).momentum = 0.9;
  CHECK(throws<oc::ValueError>("momentum_buffer is needed",
                               [&] { moved.step(std::vector{grad.view(), one.view()}); }));
  CHECK(throws<oc::ValueError>("grads must have 2 entries", [&] { moved.step({}); }));
  CHECK(throws<oc::ValueError>("must not share memory",
                               [&] { oc::Adam(std::vector{a.view(), a.view()}); }));
}

TEST_CASE("nadam keeps a scalar beside its moments") {
  const Array<float> owned{0};
  const Weight borrowed({0}, {1});
  const Array<double> mu_product{0};
  const oc::NAdamOptions options{.lr = 0.1};
  CHECK(oc::state_spec(options, oc::DType::float32).scalars.at(0)->dtype == oc::DType::float64);
  oc::NAdam(std::vector{owned.view()}, options).step(std::vector{borrowed.grad.view()});

  oc::Parameter param = borrowed.parameter();
  CHECK(throws<oc::ValueError>("mu_product is needed", [&] { oc::step({&param, 1}, options); }));
  param.scalars = {mu_product.view({})};
  oc::step({&param, 1}, options);
  CHECK(near(owned, {-0.1056452}));
  CHECK(near(borrowed.value, {-0.1056452}));
  CHECK(near(mu_product, {0.4500735}));
}

TEST_CASE("a failed allocation changes nothing") {
  const Array<float> weight{30, 40}, grad{1, 1};
  bool fails = false;
  oc::Context context;
  context.allocate = [&](std::size_t bytes, oc::Device) {
    return fails ? nullptr : allocate(bytes);
  };
  oc::LAMB optimizer(std::vector{weight.view()},
                     {.lr = 0.01, .weight_decay = 0, .adapt = oc::Adapt::decayed}, context);
  fails = true;
  CHECK(throws<std::bad_alloc>("", [&] { optimizer.step(std::vector{grad.view()}); }));
  CHECK(near(weight, {30, 40}));
  fails = false;
  optimizer.step(std::vector{grad.view()});
  CHECK(near(weight, {29.99, 39.99}));
}
