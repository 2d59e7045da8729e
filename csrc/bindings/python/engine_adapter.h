// Driving the engine with Python arrays, which the plain and the torch optimizers share.
#pragma once

#include "bindings/python/hyperparameters.h"
#include "optim/engine.h"

namespace optimcore::bindings {

using detail::CachedTensor;
using detail::ParameterRecord;

class EngineAdapter {
 public:
  /// Asks `array` where its memory is now, and binds that. `Use::read` is for gradients.
  void bind(Call& call, CachedTensor& cached, py::handle array, Use use, Name name);
  /// Tells the engine which part of a DTensor `param` is, or that it is no DTensor.
  void set_shard(ParameterRecord& record, py::handle param);

  /// Takes the step that the engine has been given. Answers with the norm, if any option needs it,
  /// and whether the step was skipped. `norm_dtype` is the widest that a weight is computed in.
  py::tuple step(Call& call, StepOptions options, DType norm_dtype);

  /// `StepStatistics`, by name.
  py::dict statistics() const;

  detail::Engine engine;
  Workspace workspace;

 private:
  bool rebind_torch(Call& call, CachedTensor& cached, py::handle array, Use use);
  Result skip_flag(Call& call, bool can_skip);

  py::object never_skipped_;  ///< The answer of every step that cannot skip.
};

}  // namespace optimcore::bindings
