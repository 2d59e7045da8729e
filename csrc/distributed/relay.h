// Collectives for a caller who can run them only between two calls, as XLA does.
//
// The step is called several times. Each call loads the sums that are known, goes on from there,
// stores its own share of the next ones, and pauses. The caller adds those up over the devices.
#pragma once

#include <exception>

#include "backend/multi_tensor.h"
#include "backend/scalars.h"
#include "distributed/communicator.h"

namespace optimcore::detail {

class Relay final : public Communicator {
 public:
  /// Thrown out of the step.
  struct Pause : std::exception {};

  /// `buffers` has one for each collective of the step, with two values for each number. The first
  /// `known` of them hold results, and the step pauses once it has filled the first `wanted`.
  Relay(std::span<const Tensor> buffers, std::size_t known, std::size_t wanted,
        const Context& context)
      : buffers_(buffers), known_(known), wanted_(wanted), context_(context) {}

  bool has_shards() const override { return true; }
  bool knows_next() const override { return next_ < known_; }
  void all_reduce(const Totals& totals, Scope scope) override;
  void add_up(std::span<const PartialSums> sums) override;

 private:
  std::span<const Tensor> buffers_;
  std::size_t known_, wanted_, next_ = 0;
  const Context& context_;
};

/// Each entry has doubles, and their place in a buffer. A sum of squares can be too large for
/// float32, so a large number goes into the second of its two values, scaled down.
struct CopySums {
  const TensorEntry<kPair>* entries;
  bool loads;

  OPTIMCORE_DEVICE_INLINE void operator()(std::uint32_t entry, std::int64_t index) const {
    const TensorEntry<kPair>& own = entries[entry];
    if (index >= own.count) return;
    const DType dtype = own.dtype[1];
    double& number = reinterpret_cast<double*>(own.data[0])[index];
    char* small = own.data[1] + 2 * index * size_of(dtype);
    char* large = small + size_of(dtype);
    if (loads) {
      number = read_at(small, dtype) + read_at(large, dtype) * 0x1p140;
      return;
    }
    write_at(small, dtype, number < 0x1p100 ? number : 0);
    write_at(large, dtype, number < 0x1p100 ? 0 : number * 0x1p-140);
  }
};

}  // namespace optimcore::detail
