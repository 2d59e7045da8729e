// The tables that every kind of rule needs, and the stage that computes coefficients from them.
#pragma once

#include "optim/stages.h"
#include "optim/step_kernels.h"

namespace optimcore::detail {

/// Where a weight's elements lie in the row-major order of the whole tensor, for rounding noise.
struct ElementIndices {
  std::uint32_t strides_at;  ///< In `stride_table`, or zero if that is their order in memory.
  std::uint32_t first;
};
ElementIndices list_indices(const Tensor& weight, const Placement* placement,
                            std::vector<std::int64_t>& stride_table);

/// A square below float32's normal range has a root below 1e-19, or 1e-16 once its bias is
/// corrected. Beside an `eps` under this bound that is no longer negligible.
inline constexpr double kSmallestEpsForFlushing = 1e-12;

template <class Rule>
class RuleTables : public Stages {
 public:
  void clear(std::size_t expected) override {
    list_.clear(expected);
    params_.clear();
    compressed_.clear();
    statistics_.clear();
    compressed_count_ = active_count_ = 0;
  }

  void add_idle() override {
    list_.add_empty();
    add_blank_metadata();
  }

  bool add(const ParameterTensors& param) override {
    add_blank_metadata();
    CompressedMetadata<Rule>& stored = compressed_.back();
    for (std::size_t k = 0; k < param.slots.size(); ++k) {
      const StateSlot& slot = param.slots[k];
      const Tensor& tensor = param.state[k];
      switch (slot.role) {
        case Role::count:
          params_.back() = {static_cast<std::int64_t*>(tensor.data), param.group};
          break;
        case Role::master:
        case Role::average: break;
        case Role::moment: stored.encodings[slot.number] = slot.encoding; break;
        case Role::scales:
          stored.scales[slot.number] = static_cast<std::uint16_t*>(tensor.data);
          break;
        case Role::statistic:
          statistics_.end()[slot.number - kStatisticCount<Rule>] =
              static_cast<double*>(tensor.data);
          break;
      }
    }
    list_.add(operands_of(param));
    ++active_count_;
    if (is_compressed(list_.entries.size() - 1)) {
      const ElementIndices indices =
          list_indices(param.weight, param.placement, list_.stride_table);
      stored.index_strides_at = indices.strides_at;
      stored.first_index = indices.first;
      ++compressed_count_;
    }
    return list_.entries.back().dense;
  }

  void move_gradient(std::size_t entry, void* data) override {
    if (is_active(entry)) list_.entries[entry].data[kGrad] = static_cast<char*>(data);
  }

  void count_kernels(StepStatistics& statistics) const override {
    statistics.compressed += compressed_count_;
    statistics.full_precision += active_count_ - compressed_count_;
  }

 protected:
  static constexpr int kOperands = kStepOperands<Rule>;

  static auto operands_of(const ParameterTensors& param) {
    typename TensorList<kOperands>::Operands operands = {&param.weight, &param.grad};
    operands[kUpdate<Rule>] = param.update;
    for (std::size_t k = 0; k < param.slots.size(); ++k) {
      if (const int operand = operand_of(param.slots[k]); operand >= 0)
        operands[operand] = &param.state[k];
    }
    return operands;
  }

  bool is_active(std::size_t entry) const { return params_[entry].count != nullptr; }

  /// Whether an active entry needs the `Compressed` policy.
  bool is_compressed(std::size_t i) const {
    const TensorEntry<kOperands>& entry = list_.entries[i];
    const auto is_encoded = [](Encoding encoding) { return encoding != Encoding::full; };
    return (size_of(entry.dtype[kWeight]) == 2 && entry.data[kMaster] == nullptr) ||
           std::ranges::any_of(compressed_[i].encodings, is_encoded);
  }

  /// `Named` is the rule whose schema the groups have. Its options must convert to `Rule`'s.
  template <class Named = Rule>
  void plan_coefficients(Executor& executor, const StepInputs& inputs) {
    groups_.assign(inputs.groups.size(), {});
    may_flush_ = true;
    for (std::size_t g = 0; g < groups_.size(); ++g) {
      if (!is_schema_of<Named>(inputs.groups[g].schema())) continue;
      groups_[g] = inputs.groups[g].as<typename Named::Options>();
      may_flush_ = may_flush_ && least_denominator(groups_[g]) >= kSmallestEpsForFlushing;
    }
    prepare_ = {};
    prepare_.clip = inputs.clip;
    prepare_.seed = inputs.seed;
    prepare_.noise_words = inputs.traced.noise_words;
    traced_count_ = inputs.traced.options.size();
    if (traced_count_ > 0) executor.stage(traced_, inputs.traced.options);
    executor.stage(prepare_.entries, list_.entries);
    executor.stage(prepare_.params, params_);
    executor.stage(prepare_.groups.options, groups_);
    prepare_.groups.count = static_cast<std::uint32_t>(groups_.size());
    prepare_.groups.statistics_each = kGroupStatisticCount<Rule>;
    if (!inputs.group_statistics.empty())
      executor.stage(prepare_.groups.statistics, inputs.group_statistics);
    executor.reserve(prepare_.coefficients, params_.size());
    if (PreparesStatistics<Rule>) executor.stage(prepare_.statistics, statistics_);
    if (compressed_count_ == 0) return;
    executor.stage(prepare_.compressed_metadata, compressed_);
    executor.stage(prepare_.stride_table, list_.stride_table);
    executor.reserve(prepare_.compressed, params_.size());
  }

  void compute_coefficients(const Executor& executor, const double* squares) const {
    if (traced_count_ > 0) {
      // The table is this step's own copy.
      auto* table = const_cast<typename Rule::Options*>(prepare_.groups.options);
      executor.decide(FillInOptions{{}, traced_, reinterpret_cast<char*>(table), sizeof *table},
                      nullptr, traced_count_);
    }
    executor.decide(prepare_, squares, params_.size());
  }

  /// A kernel that reads those coefficients.
  template <class K>
  K kernel() const {
    K made{};
    made.coefficients = prepare_.coefficients;
    made.compressed = prepare_.compressed;
    made.may_flush = may_flush_;
    return made;
  }

  TensorList<kOperands> list_;
  std::vector<CompressedMetadata<Rule>> compressed_;
  std::size_t active_count_ = 0, compressed_count_ = 0;
  PrepareStep<Rule> prepare_{};
  std::vector<typename Rule::Options> groups_;  ///< Another rule's groups have the defaults here.

 private:
  template <class Named>
  static bool is_schema_of(const Schema& schema) {
    if constexpr (requires { Named::kIsTraced; }) {
      return schema.is_traced;
    } else {
      return !schema.is_traced && std::string_view(schema.name) == Named::name;
    }
  }

  static double least_denominator([[maybe_unused]] const typename Rule::Options& o) {
    if constexpr (requires { Rule::least_denominator(o); }) {
      return Rule::least_denominator(o);
    } else if constexpr (kHasSquare<Rule> && HasOptaxForm<typename Rule::Options>) {
      return o.eps + std::sqrt(o.optax.eps_root);
    } else if constexpr (kHasSquare<Rule>) {
      return o.eps;
    } else {
      return kInfinity;
    }
  }

  void add_blank_metadata() {
    params_.emplace_back();
    compressed_.emplace_back();
    statistics_.resize(statistics_.size() + kStatisticCount<Rule>);
  }

  std::vector<ParameterMetadata> params_;
  std::vector<double*> statistics_;
  bool may_flush_ = true;
  const TracedOption* traced_ = nullptr;
  std::size_t traced_count_ = 0;
};

}  // namespace optimcore::detail
