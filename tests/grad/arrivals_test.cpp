#include "grad/arrivals.h"

#include "device.h"

using namespace test;
using oc::detail::Arrival;

TEST_CASE("a step's norm is estimated as its gradients arrive") {
  const Array<float> first{3, 4}, second{std::vector<float>(8203, 1)}, third{2};
  const Array<double> sums{0, 0, 0, 0, 0, 0}, one{0}, two{0, 0};
  // The last step agrees with this one's order for two gradients, where it had these shares.
  const Array<double> history{7, 0.25, 8, 0.5, -1, 1};
  const std::vector<Arrival> own = {{7, 0.1}, {8, 0.7}, {9, 0.8}};
  const auto measure = [&](std::size_t start, const std::vector<oc::Tensor>& grads,
                           const Array<double>& out, std::optional<oc::Tensor> known) {
    const auto some = std::span(own).subspan(start, grads.size());
    oc::detail::measure_gradients(grads, out.view(),
                                  {{start, some, sums.view({3, 2}), std::move(known), false}}, {});
  };
  measure(0, {first.view()}, one, history.view({3, 2}));
  measure(1, {second.view(), third.view()}, two, history.view({3, 2}));
  CHECK(near(one, {25 / 0.25}));
  CHECK(near(two, {8228 / 0.5, 8232 / 0.8}));
  CHECK(near(sums, {7, 25, 8, 8228, 9, 8232}));

  measure(1, {second.view(), third.view()}, two, std::nullopt);
  CHECK(near(two, {8203, 4}));
  CHECK(throws<oc::ValueError>(
      "history", [&] { measure(1, {second.view(), third.view()}, two, history.view({2, 2})); }));
}
