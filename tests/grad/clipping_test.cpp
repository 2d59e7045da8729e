#include "device.h"

using namespace test;

TEST_CASE("every clip in place and into other tensors") {
  const Array<float> grad{6, -8}, out{0, 0}, weight{3, 4}, norm{0};
  const std::vector grads{grad.view()}, outs{out.view()};
  oc::clip(grads, outs, 7);
  CHECK(near(out, {6, -7}));
  CHECK(near(grad, {6, -8}));
  oc::clip_by_block_rms(grads, outs, std::sqrt(2));
  CHECK(near(out, {1.2, -1.6}));
  oc::adaptive_grad_clip(grads, std::vector{weight.view()}, outs, {.clipping = 0.2});
  CHECK(near(out, {0.6, -0.8}));
  oc::clip_by_global_norm(grads, grads, {.max_norm = 7, .ord = 1, .norm_out = norm.view({})});
  CHECK(near(grad, {3, -4}));
  CHECK(near(norm, {14}));
  oc::scale(grads, grads, -2);
  CHECK(near(grad, {-6, 8}));
  CHECK(throws<oc::ValueError>("out must have 1 entries", [&] { oc::clip(grads, {}, 1); }));
  CHECK(throws<oc::ValueError>(
      "no reduce hook", [&] { oc::clip_by_block_rms(grads, grads, 1, with_other_rank({0})); }));
}

TEST_CASE("norms of any order") {
  const Array<float> a(std::vector<float>(70001, -2)), b{3}, out{0, 0};
  for (const double ord : {1.0, 2.0, 3.5, HUGE_VAL}) {
    oc::tensor_norms(std::vector{a.view(), b.view()}, out.view(), ord);
    CHECK(near(out, {2 * std::pow(70001, 1 / ord), 3}));
  }
}

// Every buffer is an allocation of its exact size, which lets a memory checker see any overrun.
TEST_CASE("units and examples of ragged matrices") {
  for (const std::int64_t rows : {1, 3, 65, 300}) {
    for (const std::int64_t columns : {1, 4, 27, 132, 1028, 20000}) {
      if (rows * columns > 400000) continue;
      const std::vector<float> ones(rows * columns, 1);
      const Array<float> x(ones), out(ones), sum{std::vector<float>(columns)};
      const std::vector grads{x.view({rows, columns})}, outs{out.view({rows, columns})},
          sums{sum.view()};
      for (const int axis : {0, 1}) {
        const oc::UnitAxes axes{oc::UnitAxes::Kind::listed, {axis}};
        oc::unitwise_norm(grads[0], outs[0], axes);
        CHECK(near(out, std::vector(ones.size(), std::sqrt(axis == 0 ? rows : columns))));
        oc::adaptive_grad_clip(grads, grads, outs, {.clipping = 0.5, .axes = axes});
        CHECK(near(out, std::vector(ones.size(), 0.5)));
      }
      const Array<std::int64_t> count{0};
      oc::per_example_global_norm_clip(grads, sums, count.data(), 0.5);
      CHECK(near(sum, std::vector(columns, 0.5 * rows / std::sqrt(columns))));
      CHECK(count.values()[0] == rows);
      oc::batch_mean(grads, sums);
      oc::accumulate_grads(std::vector{x.view({columns})}, sums, 2);
      CHECK(near(sum, std::vector(columns, 3.0)));
    }
  }
}

TEST_CASE("sums of examples may have any layout") {
  const Array<float> grads{1, 2, 3, 4, 3, 4, 5, 6}, out{0, 0, 0, 0};
  oc::Tensor transposed = out.view({2, 2});
  std::swap(transposed.strides[0], transposed.strides[1]);
  oc::batch_mean(std::vector{grads.view({2, 2, 2})}, std::vector{transposed});
  CHECK(near(out, {2, 4, 3, 5}));
}
