// The C++ side of test_three_groups.py, which has the reference. It steps float64 weights with a
// public owning class, and prints them with their state.
#include <iomanip>
#include <iostream>
#include <list>

#include "device.h"
#include "optim/rules/list.h"
#include "optim/schema.h"

using namespace test;

namespace {

/// Every list in the input comes after its length.
template <class T>
std::vector<T> read_list() {
  std::size_t size = 0;
  std::cin >> size;
  std::vector<T> values(size);
  for (T& value : values) {
    std::string word;
    std::cin >> word;
    value = static_cast<T>(std::stod(word));
  }
  return values;
}

void print(const std::string& name, const std::optional<oc::Tensor>& tensor) {
  if (!tensor) return;
  std::vector<double> values(tensor->size());
  copy(values.data(), tensor->data, values.size() * sizeof(double));
  std::cout << "result " << name << std::setprecision(17);
  for (const double value : values) std::cout << ' ' << value;
  std::cout << '\n';
}

/// The input has the groups' rates, each group as `Hyperparameters::pack` gives it, each weight's
/// group, each weight's shape and values, each step's limit on the norm, and each step's gradients.
template <class Options>
void step_from_input() {
  std::vector<Options> groups;
  for (const double lr : read_list<double>()) {
    const std::vector<double> packed = read_list<double>();
    std::span<const double> rest = packed;
    oc::detail::Hyperparameters group = oc::detail::schema_of(Options{}).defaults();
    group.unpack(rest, lr);
    groups.push_back(group.as<Options>());
  }
  const std::vector<std::size_t> membership = read_list<std::size_t>();
  std::list<Array<double>> memory;
  const auto read_tensors = [&] {
    std::vector<oc::Tensor> tensors;
    while (tensors.size() < membership.size()) {
      const std::vector<std::int64_t> shape = read_list<std::int64_t>();
      tensors.push_back(memory.emplace_back(read_list<double>()).view(oc::Dims(shape)));
    }
    return tensors;
  };
  oc::Optimizer<Options> optimizer(read_tensors(), groups, membership, with_products());
  for (const double limit : read_list<double>())
    optimizer.step(read_tensors(), {.max_grad_norm = limit});

  for (std::size_t i = 0; i < membership.size(); ++i) {
    const oc::Parameter& param = optimizer.parameters()[i];
    const auto spec = oc::state_spec(groups[param.group], param.value.dtype, param.value.shape);
    const std::string owner = std::to_string(i) + ' ';
    print(owner + "weight", param.value);
    print(owner + "ema", param.ema);
    for (int k = 0; k < oc::kMaxMoments; ++k) {
      if (spec.moments[k]) print(owner + spec.moments[k]->name, param.moments[k]);
    }
    for (std::size_t k = 0; k < spec.scalars.size(); ++k) {
      if (spec.scalars[k]) print(owner + spec.scalars[k]->name, param.scalars[k]);
    }
  }
}

}  // namespace

TEST_CASE("step from input" * doctest::skip()) {
  std::string rule;
  std::cin >> rule;
#define OPTIMCORE_STEP_IF_NAMED(Rule, kind) \
  if (rule == oc::detail::schema_of(oc::Rule##Options{}).name) step_from_input<oc::Rule##Options>();
  OPTIMCORE_RULES(OPTIMCORE_STEP_IF_NAMED)
  CHECK(std::cin.good());
}
