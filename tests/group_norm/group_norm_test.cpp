#include "device.h"

using namespace test;

// Every buffer is an allocation of its exact size, which lets a memory checker see any overrun.
TEST_CASE("group norm in both layouts and every way of tiling") {
  struct Shape {
    std::int64_t samples, channels, positions, groups;
  };
  for (const auto [samples, channels, positions, groups] : {Shape{2, 6, 6, 2},
                                                            {3, 40, 64, 4},
                                                            {1, 12, 5000, 4},
                                                            {1, 4, 40002, 1},
                                                            {2, 1300, 4, 2},
                                                            {2, 120, 1000, 6}}) {
    for (const bool last : {false, true}) {
      // Each channel alternates between 3 and 7, so its group's mean is 5 and its deviation 2.
      std::vector<float> values(samples * channels * positions);
      std::vector<double> expected(values.size());
      for (std::size_t i = 0; i < values.size(); ++i) {
        const bool high = (last ? i / channels : i) % 2 == 1;
        values[i] = high ? 7 : 3;
        expected[i] = high ? 4 : -2;
      }
      const oc::Dims shape =
          last ? oc::Dims{samples, positions, channels} : oc::Dims{samples, channels, positions};
      const Array<float> x(values), y(values), dx(values);
      const Array<float> weight(std::vector<float>(channels, 3)),
          bias(std::vector<float>(channels, 1));
      const Array<float> dweight(weight.values()), dbias(weight.values());
      const Array<float> mean{std::vector<float>(samples * groups)}, rstd(mean.values());
      const oc::GroupStatistics statistics{mean.view({samples, groups}),
                                           rstd.view({samples, groups})};
      const oc::GroupNormOptions options{.num_groups = groups,
                                         .weight = weight.view(),
                                         .bias = bias.view(),
                                         .eps = 1e-12,
                                         .channel_axis = last ? -1 : 1};

      oc::group_norm(x.view(shape), y.view(shape), options, statistics);
      CHECK(near(y, expected));
      CHECK(near(mean, std::vector(samples * groups, 5.0)));
      for (const auto& wanted : {std::optional(dx.view(shape)), std::optional<oc::Tensor>()}) {
        oc::group_norm_backward(x.view(shape), x.view(shape), statistics,
                                {wanted, dweight.view(), dbias.view()}, options);
        CHECK(near(dbias, std::vector(channels, 5.0 * samples * positions)));
        CHECK(near(dweight, std::vector(channels, 2.0 * samples * positions)));
      }
      CHECK(std::ranges::all_of(dx.values(), [](float value) { return std::abs(value) < 1e-5; }));
    }
  }
}
