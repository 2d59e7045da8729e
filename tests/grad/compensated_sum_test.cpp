// The GPU's float32 sums, whose arithmetic is the same on a CPU.
#include "backend/cuda/compensated_sum.h"

#include <random>

#include "device.h"

namespace {

using namespace optimcore::detail;

/// The error of a thread's sum, as a share of the terms' magnitudes.
template <class Reducer>
double error_of(const std::vector<float>& values) {
  cuda::CompensatedSum<Reducer> sum;
  long double exact = 0, magnitudes = 0;
  for (std::size_t i = 0; i < values.size(); i += 4) {
    const float some[] = {values[i], values[i + 1], values[i + 2], values[i + 3]};
    sum.add(some);
    for (const double x : some) {
      exact += Reducer::absorb(0.0, x);
      magnitudes += Reducer::absorb(0.0, std::abs(x));
    }
  }
  return static_cast<double>(magnitudes > 0 ? std::abs(sum.total() - exact) / magnitudes
                                            : sum.total());
}

double worst_error_of(const std::vector<float>& values) {
  return error_of<Sum>(values) + error_of<SumSquares>(values) + error_of<SumAbs>(values);
}

}  // namespace

TEST_CASE("compensated sums are accurate over all of float32's range") {
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed)
  for (int exponent = -149; exponent < 125; ++exponent) {
    for (const int spread : {1, 12, 270}) {
      std::vector<float> values(64);
      for (float& x : values) {
        const float fraction = std::uniform_real_distribution<float>(-2, 2)(random);
        x = std::ldexp(fraction, exponent - static_cast<int>(random() % spread));
      }
      CHECK(worst_error_of(values) < 1e-9);
      std::ranges::sort(values, {}, [](float x) { return std::abs(x); });
      CHECK(worst_error_of(values) < 1e-9);
    }
  }
}

TEST_CASE("compensated sums keep many terms that are each too small to count") {
  for (int k = 0; k < 280; ++k) {
    std::vector<float> values(1024, static_cast<float>(0.5 * std::pow(0.93, k)));
    values[0] = 1;
    CHECK(worst_error_of(values) < 1e-6);
  }
}

TEST_CASE("compensated sums hide nothing that is not finite") {
  for (const float bad : {INFINITY, NAN}) {
    cuda::CompensatedSum<SumSquares> sum;
    for (const float x : {0.0F, 1.0F, bad, 2.0F}) sum.add({x, x});
    CHECK(std::fpclassify(sum.total()) == std::fpclassify(bad));
  }
}
