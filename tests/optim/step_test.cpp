#include "device.h"

using namespace test;

TEST_CASE("adam takes a first step") {
  const Weight w({1, 2, 3}, {0.1F, 0.2F, 0.3F});
  oc::step(std::vector{w.parameter()}, oc::AdamOptions{.lr = 0.01});
  CHECK(near(w.value, {0.99, 1.99, 2.99}));
  CHECK(near(w.first, {0.01, 0.02, 0.03}));
  CHECK(near(w.second, {1e-5, 4e-5, 9e-5}));
  CHECK(near(w.count, {1}));
}

TEST_CASE("groups share one clip and results stay on the device") {
  const Weight a({0}, {6}), b({0}, {8});
  const Array<float> lr{2}, norm{0};
  const Array<std::int64_t> steps{41};
  const std::vector<oc::SGDOptions> groups = {
      {.lr = 1}, {.lr = oc::Scalar(lr.data(), oc::DType::float32, device())}};
  oc::step(
      std::vector{a.parameter(0), b.parameter(1)}, groups,
      {.max_grad_norm = 1, .grad_scale = 2, .norm_out = norm.view({}), .step_count = steps.data()});
  CHECK(near(a.value, {-0.6}));
  CHECK(near(b.value, {-1.6}));
  CHECK(near(norm, {5}));
  CHECK(near(steps, {42}));
}

TEST_CASE("the reduce hook completes sharded norms") {
  const Weight shard({0}, {3}), replicated({0}, {12});
  const Array<double> norm{0};
  const oc::Context context = with_other_rank({16, 0});
  oc::global_norm(std::vector{shard.grad.view(), replicated.grad.view()}, norm.view({}), 2,
                  context);
  CHECK(near(norm, {13}));
  oc::step(std::vector{shard.parameter(), replicated.parameter()}, oc::SGDOptions{.lr = 13},
           {.max_grad_norm = 1}, context);
  CHECK(near(shard.value, {-3}));
  CHECK(near(replicated.value, {-12}));
}

TEST_CASE("scratch comes from the context once") {
  const Weight w({1}, {1});
  int calls = 0;
  oc::Context context;
  context.allocate = [&](std::size_t bytes, oc::Device) {
    if (++calls > 1) throw std::bad_alloc();
    return allocate(bytes);
  };
  const auto step = [&] {
    oc::step(std::vector{w.parameter()}, oc::SGDOptions{.lr = 0.5}, {.max_grad_norm = 9}, context);
  };
  step();
  CHECK(throws<std::bad_alloc>("", step));
  CHECK(near(w.value, {0.5}));
  CHECK(near(w.count, {1}));
}

TEST_CASE("a refused step changes nothing") {
  const Weight a({1, 1}, {1, 1}), b({1, 1}, {1, 1});
  const auto with = [&](auto damage) {
    return [&, damage] {
      std::vector params{a.parameter(), b.parameter()};
      damage(params[1]);
      oc::step(params, oc::AdamWOptions{});
    };
  };
  using P = oc::Parameter;
  CHECK(throws<oc::ValueError>("grads[1] must have shape",
                               with([&](P& p) { p.grad = b.grad.view({1}); })));
  CHECK(throws<oc::ValueError>("exp_avg_sq is needed", with([](P& p) { p.moments[1].reset(); })));
  CHECK(throws<oc::ValueError>("share memory", with([](P& p) { p.moments[1] = p.moments[0]; })));
  CHECK(throws<oc::ValueError>("share memory", with([&](P& p) { p.step = a.count.data(); })));
  CHECK(throws<oc::ValueError>("params[1].step", with([](P& p) { p.step = nullptr; })));
  CHECK(throws<oc::ValueError>("params[1].group", with([](P& p) { p.group = 1; })));
  CHECK(throws<oc::TypeError>("exp_avg must be float32",
                              with([](P& p) { p.moments[0]->dtype = oc::DType::float16; })));
  CHECK(near(a.value, {1, 1}));
  CHECK(near(a.first, {0, 0}));
  CHECK(near(a.count, {0}));
}

TEST_CASE("state spec names what to allocate") {
  const oc::StateSpec spec = oc::state_spec(oc::AdamWOptions{}, oc::DType::bfloat16);
  CHECK(spec.master->dtype == oc::DType::int16);
  CHECK(spec.moments[1]->dtype == oc::DType::float32);
  CHECK(!spec.moments[2]);
  CHECK(!oc::state_spec(oc::SGDOptions{}, oc::DType::float32).moments[0]);
}

// Every buffer is an allocation of its exact size, which lets a memory checker see any overrun.
TEST_CASE("ragged and reversed tensors") {
  for (const std::size_t size : {1, 3, 4, 1023, 2052, 16385, 70001, 70004}) {
    for (const bool reversed : {false, true}) {
      std::vector<float> grads(size);
      std::vector<double> expected(size);
      for (std::size_t i = 0; i < size; ++i) {
        grads[reversed ? size - 1 - i : i] = i % 3 == 0 ? -2 : 2;
        expected[i] = i % 3 == 0 ? 1.5 : 0.5;
      }
      const Weight w(std::vector<float>(size, 1), grads);
      oc::Parameter param = w.parameter();
      if (reversed) {
        param.grad->data = w.grad.data() + size - 1;
        param.grad->strides[0] = -4;
      }
      oc::step(std::vector{param}, oc::AdamOptions{.lr = 0.5}, {.max_grad_norm = 100});
      CHECK(near(w.value, expected));
    }
  }
}

TEST_CASE("lamb and lars take their norms over all shards") {
  const Weight lamb({30}, {1}), lars({3}, {4});
  oc::step(std::vector{lamb.parameter()},
           oc::LAMBOptions{.lr = 0.01, .weight_decay = 0, .max_trust_ratio = INFINITY}, {},
           with_other_rank({40 * 40, 1}));
  oc::step(std::vector{lars.parameter()},
           oc::LARSOptions{.lr = 1, .weight_decay = 0.1, .trust_coefficient = 0.01}, {},
           with_other_rank({4 * 4, 3 * 3}));
  CHECK(near(lamb.value, {29.64645}));
  CHECK(near(lars.value, {2.960909}));
}

TEST_CASE("trust ratios of tensors that span several blocks") {
  for (const std::size_t size : {1, 1023, 12289, 70001, 70004}) {
    const std::vector<float> twos(size, 2), ones(size, 1);
    const Weight lamb(twos, ones), lars(twos, ones);
    oc::step(std::vector{lamb.parameter()}, oc::LAMBOptions{.lr = 0.25});
    oc::step(
        std::vector{lars.parameter()},
        oc::LARSOptions{.lr = 1, .trust_coefficient = 0.25, .variant = oc::LARSVariant::optax});
    const std::vector<double> expected(size, 1.5);
    CHECK(near(lamb.value, expected));
    CHECK(near(lars.value, expected));
  }
}
