#include "distributed/relay.h"

#include "core/executor.h"
#include "optimcore/errors.h"

namespace optimcore::detail {

void Relay::all_reduce(const Totals& totals, Scope /*scope*/) {
  const auto count = static_cast<std::int64_t>(totals.tensors * totals.per_tensor);
  const PartialSums all{0, 0, view(totals.values, DType::float64, {count}, buffers_[0].device)};
  add_up({&all, 1});
}

void Relay::add_up(std::span<const PartialSums> sums) {
  if (next_ >= buffers_.size())
    throw ValueError("this step needs more of other devices than the sums that were provided for");
  const Tensor& buffer = buffers_[next_];
  TensorList<kPair> list;
  std::int64_t used = 0;
  for (const PartialSums& own : sums) {
    const Tensor place = view(static_cast<char*>(buffer.data) + used * size_of(buffer.dtype),
                              buffer.dtype, own.values.shape, buffer.device);
    list.add({&own.values, &place});
    used += 2 * place.size();
  }
  if (used > buffer.size()) throw ValueError("a buffer for sums is too small");

  Executor executor(buffer.device, context_);
  Pass<kPair> pass{};
  executor.plan_index_loop(pass, list, [&](std::size_t i) { return list.entries[i].count; });
  executor.commit();
  executor.index_loop(CopySums{pass.entries, knows_next()}, pass);
  if (++next_ == wanted_) throw Pause{};
}

}  // namespace optimcore::detail
