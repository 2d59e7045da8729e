// `orthogonalize`, for front ends and rules that read its options through Muon's schema. Of those
// it uses the ones that `OrthogonalizeOptions` has.
#pragma once

#include "core/executor.h"
#include "optim/schema.h"

namespace optimcore::detail {

void orthogonalize(std::span<const Tensor> matrices, std::span<const Tensor> out,
                   Hyperparameters group, const Context& context);

/// What is wrong with a tensor of this shape, if anything.
std::string orthogonalize_misfit(const Hyperparameters& group, const Dims& shape);

/// The same as a part of a larger call, for tensors and options that have been checked.
class Orthogonalizer {
 public:
  Orthogonalizer(std::span<const Tensor> matrices, std::span<const Tensor> out,
                 const Hyperparameters& group);
  ~Orthogonalizer();

  std::size_t scratch_bytes() const;
  /// `scratch` is aligned as optim/matrix/scratch.h asks.
  void plan(Executor& executor, const Checker& check, char* scratch);
  void run(const Executor& executor) const;

 private:
  struct Plan;
  std::unique_ptr<Plan> plan_;
};

}  // namespace optimcore::detail
