#include "optim/program/program.h"

#include <bitset>
#include <utility>

#include "core/layout.h"
#include "optim/storage.h"

namespace optimcore::detail::program {
namespace {

#define OPTIMCORE_OPERAND_COUNT(name, operands) operands,
constexpr std::array kOperandCounts = {OPTIMCORE_OPS(OPTIMCORE_OPERAND_COUNT)};
#undef OPTIMCORE_OPERAND_COUNT

/// The domain of a statistic, beside a weight of this rank.
Domain domain_of(const SlotSpec& spec, std::size_t rank) {
  if (spec.shape == scalar_shape || rank < 2) return Domain::scalar;
  return spec.shape_argument == 1 ? Domain::rows : Domain::columns;
}

class Validator {
 public:
  Validator(Program& program, const StateDeclaration& states, std::size_t rank)
      : program_(program), states_(states), rank_(rank) {}

  void run() {
    check_arrays();
    for (Stage& stage : program_.stages) {
      stage_ = &stage;
      const std::size_t most = stage.domain == Domain::scalar ? kMostScalars : kMostInstructions;
      require(!stage.code.empty() && stage.code.size() <= most, "a stage is empty or too long");
      require(exists(stage.domain), "a stage has no domain at this rank");
      require(!has_finished_ || stage.domain != Domain::elements, "a pass follows the last");
      stage.first_scalar = program_.scalars;
      if (stage.domain == Domain::scalar) {
        std::ranges::for_each(stage.code, [&](Instruction i) { check_scalar(i); });
      } else {
        stage.orthogonalizes() ? check_orthogonalize() : check_pass();
      }
    }
    require(has_finished_, "it never moves the weight");
    program_.is_elementwise = program_.is_elementwise && !program_.knows_shape;
  }

 private:
  void require(bool holds, const char* problem) const {
    if (!holds) throw ValueError(std::string(states_.rule) + ": invalid program: " + problem);
  }

  bool exists(Domain domain) const {
    if (domain == Domain::scalar || domain == Domain::elements) return true;
    return domain < Domain::elements && rank_ >= (domain == Domain::matrices ? 3 : 2);
  }

  void check_arrays() {
    const std::vector<Domain>& arrays = program_.arrays;
    require(arrays.size() >= kMostStatistics && arrays.size() <= kMostArrays, "it has bad arrays");
    for (std::size_t k = 0; k < arrays.size(); ++k) {
      const bool is_state = k < states_.statistics.size();
      require(is_state ? arrays[k] == domain_of(states_.statistics[k], rank_) : exists(arrays[k]),
              "an array has the wrong domain");
      written_arrays_[k] = is_state;
    }
  }

  void use_array(std::size_t k, Domain domain) {
    const bool is_state = k < states_.statistics.size();
    require(k < program_.arrays.size() && (is_state || k >= kMostStatistics), "no such array");
    require(program_.arrays[k] == domain && (is_state || domain != Domain::scalar),
            "an array is used in another domain");
    if (is_state) program_.used.statistics |= 1U << k;
    if (!is_state || states_.statistics[k].shape != scalar_shape) program_.is_elementwise = false;
    stage_->has_arrays = true;
  }

  void read_array(std::size_t k, Domain domain) {
    use_array(k, domain);
    require(written_arrays_[k], "an array is read before it is written");
  }

  bool is_scalar(int operand) const {
    return operand >= kFirstScalar && operand - kFirstScalar < program_.scalars;
  }

  int operand_count(Instruction i) const {
    require(static_cast<std::size_t>(i.op) < kOperandCounts.size(), "no such operation");
    return program::operand_count(i.op);
  }

  void check_scalar(Instruction i) {
    const std::array operands = {i.x, i.y, i.z};
    for (int k = 0; k < operand_count(i); ++k) require(is_scalar(operands[k]), "no such scalar");
    switch (i.op) {
      case Op::constant: require(i.y < program_.constants.size(), "no such constant"); break;
      case Op::option:
        require(i.y < kMostOptions && i.z < kMostNumbersInOption, "no such option");
        break;
      case Op::length:
        require(i.y < rank_, "no such axis");
        program_.is_elementwise = false;
        break;
      case Op::total: require(i.y < program_.totals, "no such total"); break;
      case Op::load:
      case Op::store: use_array(i.y, Domain::scalar); break;
      default:
        require(is_arithmetic(i.op) || i.op == Op::lr || i.op == Op::count, "not for scalars");
    }
    require(++program_.scalars <= kMostScalars, "it has too many scalars");
  }

  void check_orthogonalize() {
    const Instruction i = stage_->code[0];
    require(stage_->code.size() == 1 && stage_->domain == Domain::elements && rank_ >= 2 &&
                i.z < program_.iterations.size(),
            "orthogonalize is misplaced");
    read_array(i.y, Domain::elements);
  }

  void check_pass() {
    filled_ = reserved_ = {};
    int reductions = 0;
    for (const Instruction i : stage_->code) {
      if (!is_reduction(i.op)) continue;
      require(++reductions <= kMostReductions, "a pass has too many reductions");
      const int count = i.op == Op::column_sum ? 2 : is_along_rows(i.op) ? 0 : 1;
      for (int k = 0; k < count; ++k) reserved_[claim(i.z + k)] = true;
    }
    std::bitset<kMostArrays> written;
    bool stores_moments = false;
    for (const Instruction& i : stage_->code) {
      check_operands(i, &i == stage_->code.data());
      check_access(i, written);
      if (i.to != kNowhere) filled_[claim(i.to)] = true;
      stores_moments = stores_moments || i.op == Op::store_moment;
    }
    written_arrays_ |= written;
    const auto scalars = static_cast<std::int64_t>(stage_->scalars.size());
    require(stage_->registers + ceil_div(scalars, kScalarsInRegister) <= kMostRegisters,
            "a pass has too many scalars");
    require(stage_->is_final || !stores_moments, "only the last pass may write moments");
    require(!stage_->is_final || !stage_->is_tiled, "the last pass reduces along an axis");
  }

  int claim(int number) {
    require(number < kMostRegisters && !reserved_[number], "a register is out of range or taken");
    stage_->registers = std::max(stage_->registers, number + 1);
    return number;
  }

  void check_operands(Instruction i, bool is_first) {
    const int count = operand_count(i);
    const auto is_filled = [&](int operand) {
      return operand < kMostRegisters && filled_[operand];
    };
    const auto is_value = [&](int operand) {
      if (!is_arithmetic(i.op) || !is_scalar(operand)) return is_filled(operand);
      if (std::ranges::count(stage_->scalars, operand - kFirstScalar) == 0)
        stage_->scalars.push_back(operand - kFirstScalar);
      return true;
    };
    require(count == 0 ? i.x == kLast : (i.x == kLast && !is_first) || is_value(i.x), "bad x");
    require((count < 2 || is_value(i.y)) && (count < 3 || is_value(i.z)), "bad y or z");
    require(is_arithmetic(i.op) || count == 0 || i.to == kNowhere, "a store has no result");
  }

  void check_access(Instruction i, std::bitset<kMostArrays>& written) {
    const Domain domain = stage_->domain;
    const bool on_elements = domain == Domain::elements;
    if (is_arithmetic(i.op)) return;
    if (is_reduction(i.op)) return check_reduction(i, written);
    require(i.op <= Op::store, "not for a pass");
    require(on_elements || i.op == Op::load || i.op == Op::load_by_row || i.op == Op::store,
            "only for a pass over the elements");
    switch (i.op) {
      case Op::finish:
        require(!std::exchange(has_finished_, true), "it moves the weight twice");
        stage_->is_final = true;
        stage_->operands_read |= 1U << kAverage;
        [[fallthrough]];
      case Op::weight: stage_->operands_read |= 1U << kWeight | 1U << kMaster; break;
      case Op::gradient: stage_->operands_read |= 1U << kGrad; break;
      case Op::load_moment:
      case Op::store_moment:
        require(i.y < states_.moments.size(), "no such moment");
        require(i.z == states_.moments[i.y].square, "a moment has another encoding");
        program_.used.moments |= 1U << i.y;
        if (i.op == Op::load_moment) stage_->operands_read |= 1U << (kMoment + i.y);
        break;
      case Op::load: return read_array(i.y, domain);
      case Op::load_by_row:
        require(domain != Domain::matrices, "matrices have no rows");
        return read_array(i.y, reduced(Op::row_sum, domain));
      case Op::load_by_column: return read_array(i.y, Domain::columns);
      case Op::load_by_matrix: return read_array(i.y, Domain::matrices);
      default: use_array(i.y, domain); written[i.y] = true;
    }
  }

  void check_reduction(Instruction i, std::bitset<kMostArrays>& written) {
    program_.is_elementwise = false;
    if (!is_along_axis(i.op)) {
      require(i.y == program_.totals++, "totals must be numbered in order");
      stage_->has_totals = true;
      return;
    }
    const Domain domain = stage_->domain;
    require(domain == Domain::elements || (is_along_rows(i.op) && domain != Domain::matrices),
            "that domain has no such axis");
    use_array(i.y, reduced(i.op, domain));
    require(i.y >= kMostStatistics && !written_arrays_[i.y] && !written[i.y],
            "a reduction needs an array of its own");
    written[i.y] = stage_->is_tiled = true;
  }

  Program& program_;
  const StateDeclaration& states_;
  std::size_t rank_;
  Stage* stage_ = nullptr;
  bool has_finished_ = false;
  std::bitset<kMostArrays> written_arrays_;
  std::bitset<kMostRegisters> filled_, reserved_;
};

}  // namespace

int operand_count(Op op) { return kOperandCounts.at(static_cast<std::size_t>(op)); }

Domain reduced(Op op, Domain domain) {
  if (!is_along_axis(op)) return Domain::scalar;
  if (domain != Domain::elements) return Domain::matrices;
  return is_along_rows(op) ? Domain::rows : Domain::columns;
}

void validate(Program& program, const StateDeclaration& states, std::size_t rank) {
  Validator(program, states, rank).run();
}

}  // namespace optimcore::detail::program
