#include "device.h"

using namespace test;

namespace {

/// What the default iteration makes of a singular value.
double iterated(double x) {
  for (int i = 0; i < 5; ++i) x = 3.4445 * x - 4.775 * std::pow(x, 3) + 2.0315 * std::pow(x, 5);
  return x;
}

}  // namespace

TEST_CASE("muon steps matrices of any shape") {
  // A diagonal matrix has its singular values in plain sight.
  const auto check = [](std::int64_t rows, std::int64_t columns, const oc::MuonOptions& options) {
    const std::int64_t side = std::min(rows, columns);
    std::vector<float> gradient(rows * columns);
    const Array<float> weight(gradient);
    for (std::int64_t i = 0; i < side; ++i) gradient[i * (columns + 1)] = 2;
    const Array<float> grad(gradient);
    oc::Muon(std::vector{weight.view({rows, columns})}, options, with_products())
        .step(std::vector{grad.view({rows, columns})});
    const double move = iterated(1 / std::sqrt(side)) * std::sqrt(1.0 * rows / side);
    CHECK(std::ranges::equal(weight.values(), gradient, [&](double found, double g) {
      return std::abs(found + move * g / 2) <= 0.02 * move * g;
    }));
  };
  for (const auto& [rows, columns] : {std::pair{3, 5}, {9, 9}, {70, 20}, {41, 11}}) {
    check(rows, columns, {.lr = 1});
    check(rows, columns, {.lr = 1, .storage = {.state_dtype = oc::StateDType::int8}});
  }
  check(9, 20, {.lr = 1, .normuon_beta = 0.9});
  if (!device().is_cuda()) return;
  check(300, 531, {.lr = 1});  // Several tiles each way.
  check(8, 1100, {.lr = 1});   // A thin product, in which a warp has several turns.
}

TEST_CASE("muon gives vectors to adamw and stages matrices that share blocks") {
  const Array<float> vector{0, 0}, stack{0, 0, 0, 0}, small{1, -1}, large{3, 4, 0, -2};
  const oc::MuonOptions options{
      .lr = 1, .ns_steps = 0, .batch_axes = 1, .storage = {.state_dtype = oc::StateDType::int8}};
  oc::Muon(std::vector{vector.view(), stack.view({2, 1, 2})}, options, with_products())
      .step(std::vector{small.view(), large.view({2, 1, 2})});
  CHECK(near(vector, {-1, 1}));
  CHECK(std::ranges::equal(stack.values(), std::vector{-0.6, -0.8, 0.0, 1.0},
                           [](double a, double b) { return std::abs(a - b) < 1e-3; }));
  const auto first_moment = [&](const oc::Dims& shape) -> std::string {
    return oc::state_spec(options, oc::DType::float32, shape).moments[0]->name;
  };
  CHECK(first_moment({2}) == "exp_avg");
  CHECK(first_moment({2, 1, 2}) == "momentum_buffer");
}

TEST_CASE("muon refuses what it cannot do") {
  const Array<float> weight{1, 2}, grad{1, 1};
  const auto step_with = [&](const oc::Context& context) {
    oc::Muon(std::vector{weight.view({1, 2})}, {}, context).step(std::vector{grad.view({1, 2})});
  };
  if (!device().is_cuda())
    CHECK(throws<oc::ValueError>("context.multiply must be set", [&] { step_with({}); }));
  CHECK(throws<oc::ValueError>("needs whole matrices", [&] { step_with(with_other_rank({1})); }));
  CHECK(near(weight, {1, 2}));
}

TEST_CASE("each of Muon's groups steps at its own rate") {
  const Array<float> fast{0, 0, 0, 0}, slow{0, 0, 0, 0}, grad{1, 0, 0, 1};
  const std::vector<oc::MuonOptions> groups = {{.lr = 1}, {.lr = 0.001}};
  oc::Muon optimizer(std::vector{fast.view({2, 2}), slow.view({2, 2})}, groups,
                     std::vector<std::size_t>{0, 1}, with_products());
  optimizer.step(std::vector{grad.view({2, 2}), grad.view({2, 2})});
  CHECK(fast.values()[0] < -0.5);
  CHECK(slow.values()[0] == doctest::Approx(0.001 * fast.values()[0]).scale(0));
  CHECK(throws<oc::ValueError>("std::nullopt", [&] {
    optimizer.step(std::vector{grad.view({2, 2}), grad.view({2, 2})}, {.max_grad_norm = 0});
  }));
}

TEST_CASE("orthogonalize works in place and refuses vectors") {
  const Array<float> matrix{3, 0, 0, 0, 4, 0};
  const std::vector views = {matrix.view({2, 3})};
  oc::orthogonalize(views, views, {}, with_products());
  CHECK(std::ranges::equal(matrix.values(),
                           std::vector<double>{iterated(0.6), 0, 0, 0, iterated(0.8), 0},
                           [](double a, double b) { return std::abs(a - b) < 0.01; }));
  CHECK(throws<oc::ValueError>("holds no matrix", [&] {
    oc::orthogonalize(std::vector{matrix.view()}, std::vector{matrix.view()}, {}, with_products());
  }));
}
