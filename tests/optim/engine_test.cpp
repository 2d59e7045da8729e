// What the engine can do that no public call shows.
#include "optim/engine.h"

#include "core/layout.h"
#include "device.h"
#include "optim/rules/list.h"
#include "optim/state/recode.h"

using namespace test;
namespace detail = oc::detail;

namespace {

template <class Options>
detail::GroupHandle add_group(detail::Engine& engine, const Options& options) {
  return engine.add_group({detail::schema_of(options), options});
}

/// For a float32 weight under a rule with at most two moments.
void select(detail::Engine& engine, detail::Checker& check, std::size_t position,
            detail::GroupHandle group, const Weight& weight) {
  detail::ParameterRecord& record = engine.record(position);
  engine.bind(record.weight, weight.value.view());
  engine.bind_gradient(record.grad, weight.grad.view());
  engine.select(check, position, group);
  const std::array state = {oc::view(weight.count.data(), oc::DType::int64, {}, device()),
                            weight.first.view(), weight.second.view()};
  for (std::size_t k = 0; k < record.state.size(); ++k) engine.bind(record.state[k], state.at(k));
}

}  // namespace

TEST_CASE("different rules share one clip and one skip") {
  const Weight a({0}, {3}), b({2}, {4});
  const Array<std::int64_t> steps{0};
  const oc::Context context;
  detail::Engine engine;
  for (const double skip : {1.0, 0.0}) {
    detail::Checker check("test", context);
    engine.begin();
    select(engine, check, 0, add_group(engine, oc::SGDOptions{.lr = 1}), a);
    select(engine, check, 7, add_group(engine, oc::LAMBOptions{.lr = 0.25}), b);
    engine.step(check, {.max_grad_norm = 1, .skip_if = skip, .step_count = steps.data()}, context);
  }
  CHECK(near(a.value, {-0.6}));
  CHECK(near(b.value, {1.5}));
  CHECK(near(b.first, {0.08}));
  CHECK(near(steps, {1}));
  CHECK(engine.statistics().plans == 1);
}

TEST_CASE("a step can write the update and leave the weight") {
  const auto update_under = [](const auto& options, std::size_t size) {
    const Weight weight(std::vector<float>(size, 1e9F), std::vector<float>(size, 2));
    Array<float> update{std::vector<float>(size)};
    const oc::Context context;
    detail::Checker check("test", context);
    detail::Engine engine;
    engine.begin();
    select(engine, check, 0, add_group(engine, options), weight);
    engine.bind(engine.record(0).update, update.view());
    engine.step(check, {}, context);
    CHECK(near(weight.value, std::vector(size, 1e9)));
    CHECK(near(weight.first, std::vector(size, 0.2)));
    return update;
  };
  for (const std::size_t size : {1, 8200, 8203}) {
    CHECK(near(update_under(oc::AdamOptions{.lr = 0.5}, size), std::vector(size, -0.5)));
    const oc::LAMBOptions lamb{.lr = 0.5, .weight_decay = 0};
    CHECK(near(update_under(lamb, size), std::vector(size, -5.0)));
  }
}

TEST_CASE("slots may be many and have shapes of their own") {
  const detail::ShapeFunction rows = [](const oc::Dims& weight,
                                        std::int64_t) -> std::optional<oc::Dims> {
    return weight.size() == 2 ? std::optional(oc::Dims{weight[0]}) : std::nullopt;
  };
  const detail::StateDeclaration declaration{.moments = {{"a"}, {"b"}, {"c"}, {"d"}},
                                             .statistics = {{.name = "rows", .shape = rows}},
                                             .state_dtype = oc::StateDType::int8,
                                             .first_moment_dtype = oc::StateDType::int8};
  const auto slots_for = [&](const oc::Dims& shape) {
    return detail::slots_for(declaration, detail::layout_of(oc::DType::float32, shape));
  };
  const detail::Slots slots = slots_for({5, 13});
  REQUIRE(slots.size() == 1 + 2 * 4 + 1);
  CHECK(std::string(slots[8].spec.name) == "scales3");
  CHECK(slots[8].layout.shape == oc::Dims{3});
  CHECK(slots[9].layout.shape == oc::Dims{5});
  CHECK(slots_for({5}).size() == 1 + 2 * 4);
}

// Every buffer is an allocation of its exact size, which lets a memory checker see any overrun.
TEST_CASE("each mix of storage at ragged lengths") {
  using oc::DType;
  const auto filled = [](DType dtype, std::int64_t size, bool with_ones) {
    const std::uint16_t one = dtype == DType::float16 ? 0x3C00 : 0x3F80;
    std::vector<std::uint16_t> words(size * oc::size_of(dtype) / 2);
    for (std::size_t i = 0; with_ones && i < words.size(); ++i)
      words[i] = dtype != DType::float32 || i % 2 == 1 ? one : 0;
    return Array<std::uint16_t>(words);
  };
  for (const DType dtype : {DType::float32, DType::bfloat16, DType::float16}) {
    for (const auto update : {oc::WeightUpdate::master, oc::WeightUpdate::stochastic}) {
      for (const auto state :
           {oc::StateDType::float32, oc::StateDType::bfloat16, oc::StateDType::int8}) {
        for (const std::int64_t size : {8, 40, 8456, 8457}) {
          const oc::AdamWOptions options{
              .lr = 1, .betas = {0, 0}, .eps = 0, .weight_decay = 0, .storage = {update, state}};
          const oc::StateSpec spec = oc::state_spec(options, dtype);
          std::vector<std::shared_ptr<void>> owners;
          const auto zeros = [&](const std::optional<oc::Slot>& slot, std::int64_t length) {
            if (!slot) return std::optional<oc::Tensor>();
            const std::vector<char> bytes(length * oc::size_of(slot->dtype));
            void* data = owners.emplace_back(allocate(bytes.size())).get();
            copy(data, bytes.data(), bytes.size());
            return std::optional(oc::view(data, slot->dtype, {length}, device()));
          };
          const auto weight = filled(dtype, size, true), grad = filled(dtype, size, true);
          const Array<std::int64_t> count{0};
          const std::int64_t blocks = (size + oc::kStateBlock - 1) / oc::kStateBlock;
          const oc::Parameter param{
              .value = oc::view(weight.data(), dtype, {size}, device()),
              .grad = oc::view(grad.data(), dtype, {size}, device()),
              .moments = {zeros(spec.moments[0], size), zeros(spec.moments[1], size)},
              .master = zeros(spec.master, size),
              .step = count.data(),
              .scales = {zeros(spec.scales[0], blocks), zeros(spec.scales[1], blocks)}};
          oc::step({&param, 1}, options);
          CHECK(weight.values() == filled(dtype, size, false).values());
        }
      }
    }
  }
}

TEST_CASE("recoding to int8 and back rounds to the nearest level") {
  for (const std::int64_t size : {1, 33, 8200, 8227}) {
    const Array<float> values{std::vector<float>(size, -1.07F)};
    const Array<std::int8_t> codes{std::vector<std::int8_t>(size)};
    const std::int64_t blocks = (size + oc::kStateBlock - 1) / oc::kStateBlock;
    const Array<std::int16_t> scales{std::vector<std::int16_t>(blocks)};
    const detail::EncodedTensor encoded{
        oc::view(codes.data(), oc::DType::int8, {size}, device()),
        oc::view(scales.data(), oc::DType::int16, {blocks}, device())};
    detail::recode({values.view()}, encoded, false, {});
    detail::recode(encoded, {values.view()}, false, {});
    CHECK(near(values, std::vector(size, -1.125)));
  }
}
