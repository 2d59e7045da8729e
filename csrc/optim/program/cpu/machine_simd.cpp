// The CPU's machine (optim/program/interpreter.h). Its registers are arrays in the L1 cache, and
// each instruction is a SIMD loop over one batch.
#include "backend/cpu/access.h"
#include "backend/cpu/accumulator.h"
#include "optim/program/cpu/elementary.h"
#include "optim/program/interpreter.h"

namespace optimcore::detail::cpu {
namespace OPTIMCORE_ISA {
namespace {

using program::Instruction;
using program::kFirstScalar;
using program::kLast;
using program::kOperands;

/// A tile's batches start anywhere, and int8 blocks follow the weight's memory order, not the
/// tile's.
template <class DTypes, bool kDense>
struct AccessInAnyOrder : Access<DTypes, kOperands, kDense> {
  int operand;

  template <int kBlock, class Word>
  OPTIMCORE_DEVICE_INLINE Bits per_block(const Word* values) const {
    const std::int64_t* strides =
        kDense ? nullptr : strides_of(this->entry, this->stride_table, operand);
    if (strides == nullptr && this->index % kBlock + this->live <= kBlock)
      return values[this->index / kBlock];
    Bits found = 0U;
    for (int lane = 0; lane < this->live; ++lane) {
      const std::int64_t at = this->index + lane;
      found.v[lane] = values[(strides != nullptr ? detail::offset_in(strides, at) : at) / kBlock];
    }
    return found;
  }
};

template <class T, class Policy>
class Machine {
 public:
  using Real = T;
  using V = Lanes<T>;

  explicit Machine(const program::ProgramPass& pass)
      : operands_read_(pass.operands_read),
        part_((kBatch + pass.length - 1) / pass.length),
        is_tallying_(pass.pass.tallies[0] != nullptr) {}

  static std::int64_t offset_in(const std::int64_t* strides, std::int64_t index) {
    return detail::offset_in(strides, index);
  }
  static bool is_leader() { return true; }
  int length() const { return length_; }

  void open(const program::Operands& operands, const T* scalars) {
    entry_ = *operands.entry;
    stride_table_ = operands.stride_table;
    scalars_ = scalars;
    tallies_ = {};
    stream_count_ = 0;
    for (int k = 0; k < kOperands && entry_.dense; ++k) {
      if ((operands_read_ >> k & 1) != 0 && entry_.data[k] != nullptr)
        streams_[stream_count_++] = {entry_.data[k], size_of(entry_.dtype[k])};
    }
  }

  void move_to(const program::Walk& walk, int batch) {
    first_ = walk.first + batch * walk.step;
    length_ = batch + 1 < walk.batches ? walk.length : walk.last_length;
    vectors_ = (length_ + V::kCount - 1) / V::kCount;
    prefetched_ = first_ + 2 * walk.step;
    prefetch_end_ = prefetched_ + length_;
  }

  void begin(Instruction i) {
    prefetch_part();
    if (i.x < kFirstScalar) last_ = registers_[i.x];
    out_ = registers_[i.to != program::kNowhere ? i.to : program::kMostRegisters];
  }

  template <int kCount, class Formula>
  void apply(Instruction i, Formula formula) {
    const Source x = source(i.x, 0), y = kCount > 1 ? source(i.y, 1) : x;
    const Source z = kCount > 2 ? source(i.z, 2) : x;
    V* out = out_;
#pragma GCC unroll 4
    for (int k = 0, count = vectors_; k < count; ++k) out[k] = formula(x[k], y[k], z[k]);
    last_ = out;
  }

  void elementary(Instruction i) {
    const Source x = source(i.x, 0), y = program::is_binary_elementary(i.op) ? source(i.y, 1) : x;
    for (int k = 0; k < vectors_; ++k) out_[k] = elementary_lanes(i.op, x[k], y[k]);
    last_ = out_;
  }

  template <class Read>
  void load(int operand, Read read) {
    for_each_access(
        operand, [&, out = out_](const auto& at, int k) OPTIMCORE_INLINED { out[k] = read(at); });
    last_ = out_;
  }

  template <class Write>
  void store(Write write) {
    for_each_access(0,
                    [&, x = last_](const auto& at, int k) OPTIMCORE_INLINED { write(at, x[k]); });
  }

  template <class Find>
  void gather(Find find) {
    T* out = reinterpret_cast<T*>(out_);
    out_[vectors_ - 1] = T(1);
    for_each_stretch(find, [&](int at, int count, program::Stretch<T> from) OPTIMCORE_INLINED {
      int k = 0;
      for (; k + V::kCount <= count; k += V::kCount)
        (from.is_repeated ? V(*from.data) : V::at(from.data + k)).save(out + at + k);
      for (; k < count; ++k) out[at + k] = from.data[from.is_repeated ? 0 : k];
    });
    last_ = out_;
  }

  template <class Find>
  void scatter(Find find) {
    for_each_stretch(find, [&](int at, int count, program::Stretch<T> to) OPTIMCORE_INLINED {
      std::memcpy(to.data, reinterpret_cast<const T*>(last_) + at, count * sizeof(T));
    });
  }

  void fill(int z, T value) {
    for (V& part : registers_[z]) part = value;
  }

  template <int kCount, class Change>
  void update(int z, T pad, Change change) {
    for (int k = 0; k < kVectors; ++k) {
      V held[kCount];
      for (int r = 0; r < kCount; ++r) held[r] = registers_[z + r][k];
      change(held, padded(k, pad));
      for (int r = 0; r < kCount; ++r) registers_[z + r][k] = held[r];
    }
  }

  template <class Put>
  void reduce(int z, program::Segments segments, bool is_max, Put put) {
    const T* values = reinterpret_cast<const T*>(z == kLast ? last_ : registers_[z]);
    const int whole = segments.stride == 1 ? segments.length / V::kCount * V::kCount : 0;
    for (int j = 0; j < segments.count; ++j) {
      const T* own = values + (segments.length == 1 ? j : segments.first(j));
      double result = whole > 0 ? reduce_vectors(own, whole, is_max) : is_max ? -kInfinity : 0;
      for (int k = whole; k < segments.length; ++k) {
        const double x = own[k * segments.stride];
        result = is_max ? maximum(result, x) : result + x;
      }
      put(j, static_cast<T>(result));
    }
  }

  // Both reducers' accumulators hold the same, so one's bytes serve as the other's.
  void clear_sum(int z) { fill(z, 0); }

  template <class Reducer>
  void add(int z) {
    Accumulator<Reducer> sum = accumulator<Reducer>(z);
    for (int k = 0; k < vectors_; ++k) sum.add(padded(k, 0));
    std::memcpy(static_cast<void*>(registers_[z]), &sum, sizeof sum);
  }

  void save_sum(int z, double* total) const { *total = accumulator<Sum>(z).total(); }

  Tally tally() { return {is_tallying_ ? &tallies_ : nullptr}; }
  void save_tally(double* first, double* second) const {
    *first = tallies_[0].total();
    *second = tallies_[1].total();
  }

 private:
  static constexpr int kVectors = program::kRegisterBytes / sizeof(V);
  static constexpr int kBatch = program::kRegisterBytes / sizeof(T), kLine = 64 / sizeof(T);

  /// A register, or with a step of zero a scalar.
  struct Source {
    const V* data;
    std::ptrdiff_t step;

    OPTIMCORE_DEVICE_INLINE V operator[](int k) const { return data[k * step]; }
  };

  struct Stream {
    const char* data;
    int element_bytes;
  };

  /// Each instruction asks for a part of a later batch, so that memory is busy during arithmetic.
  void prefetch_part() {
    const std::int64_t end = std::min(prefetched_ + part_, prefetch_end_);
    for (; prefetched_ < end; prefetched_ += kLine) {
      for (int k = 0; k < stream_count_; ++k)
        prefetch<1>(streams_[k].data, prefetched_ * streams_[k].element_bytes);
    }
  }

  Source source(int operand, int place) {
    if (operand == kLast) return {last_, 1};
    if (operand < kFirstScalar) return {registers_[operand], 1};
    splats_[place] = scalars_[operand - kFirstScalar];
    return {splats_ + place, 0};
  }

  /// Vector `k` of the last result, with `pad` beyond the batch's end.
  V padded(int k, T pad) const {
    const int live = length_ - k * V::kCount;
    if (live >= V::kCount) return last_[k];
    V x = pad;
    for (int lane = 0; lane < live; ++lane) x.v[lane] = last_[k].v[lane];
    return x;
  }

  template <class Reducer>
  Accumulator<Reducer> accumulator(int z) const {
    Accumulator<Reducer> sum;
    std::memcpy(static_cast<void*>(&sum), registers_[z], sizeof sum);
    return sum;
  }

  static double reduce_vectors(const T* values, int count, bool is_max) {
    if (!is_max) {
      Accumulator<Sum, 2> sum;
      for (int k = 0; k < count; k += V::kCount) sum.add(V::at(values + k));
      return sum.total();
    }
    V most = V::at(values);
    for (int k = V::kCount; k < count; k += V::kCount) most = maximum(most, V::at(values + k));
    T result = most.v[0];
    for (int lane = 1; lane < V::kCount; ++lane) result = maximum<T>(result, most.v[lane]);
    return result;
  }

  template <class Find, class Use>
  OPTIMCORE_DEVICE_INLINE void for_each_stretch(Find find, Use use) const {
    for (int at = 0, count = 0; at < length_; at += count) {
      const program::Stretch<T> stretch = find(first_ + at);
      count = at_most(stretch.length, length_ - at);
      use(at, count, stretch);
    }
  }

  /// Calls `use(access, k)` for each vector `k` of the batch.
  template <class Use>
  OPTIMCORE_DEVICE_INLINE void for_each_access(int operand, Use use) {
    using General = std::conditional_t<sizeof(T) == 8, DTypes<DType::float64>, MixedDTypes>;
    const TensorEntry<kOperands>& entry = entry_;
    const std::int64_t first = first_;
    const int whole = entry.dense ? length_ / V::kCount : 0;
    const auto dense = [&]<class Types>(Types) OPTIMCORE_INLINED {
      for (int k = 0; k < whole; ++k) {
        use(
            AccessInAnyOrder<Types, true>{
                {entry, nullptr, first + k * V::kCount, V::kCount, pending_, 0}, operand},
            k);
      }
    };
    if constexpr (sizeof(T) == 4) {
      const bool is_float32 =
          entry.dtype[kWeight] == DType::float32 && entry.dtype[kGrad] == DType::float32;
      is_float32 && !Policy::kIsCompressed ? dense(DTypes<DType::float32>{}) : dense(General{});
    } else {
      dense(General{});
    }
    for (int k = whole; k < vectors_; ++k) {
      const int live = at_most(length_ - k * V::kCount, V::kCount);
      use(
          AccessInAnyOrder<General, false>{
              {entry, stride_table_, first + k * V::kCount, live, pending_}, operand},
          k);
    }
  }

  V registers_[program::kMostRegisters + 1][kVectors];  ///< The last takes unnamed results.
  V splats_[3];
  PendingBlock pending_[Policy::kIsCompressed ? kOperands : 1];
  std::array<Accumulator<SumSquares, 2>, 2> tallies_;
  TensorEntry<kOperands> entry_;
  const std::int64_t* stride_table_ = nullptr;
  const T* scalars_ = nullptr;
  const V* last_ = nullptr;
  V* out_ = nullptr;
  Stream streams_[kOperands];
  std::int64_t first_ = 0, prefetched_ = 0, prefetch_end_ = 0;
  int length_ = 0, vectors_ = 0, stream_count_ = 0;
  unsigned operands_read_;
  int part_;  ///< Of a batch, in elements, that each instruction prefetches.
  bool is_tallying_;
};

template <class T, class Policy>
__attribute__((flatten, noinline)) void run_chunks(const program::ProgramPass& pass,
                                                   std::uint32_t begin, std::uint32_t end) {
  Machine<T, Policy> machine(pass);
  for (std::uint32_t chunk = begin, member = entry_of(pass.pass, begin); chunk < end; ++chunk) {
    while (chunk == pass.pass.first_chunk[member + 1]) ++member;
    program::ChunkInterpreter<Policy, Machine<T, Policy>>(pass, machine, member, chunk).run();
  }
}

}  // namespace
}  // namespace OPTIMCORE_ISA

template <Isa kIsa>
void interpret(const program::ProgramPass& pass, std::uint32_t begin, std::uint32_t end) {
  using OPTIMCORE_ISA::run_chunks;
  switch (pass.arithmetic) {
    using enum program::Arithmetic;
    case float32: return run_chunks<float, FullPrecision>(pass, begin, end);
    case compressed:
      return run_chunks<float, CompressedFor<program::Interpreted>>(pass, begin, end);
    case float64: return run_chunks<double, FullPrecision>(pass, begin, end);
  }
}

template void interpret<Isa::OPTIMCORE_ISA>(const program::ProgramPass&, std::uint32_t,
                                            std::uint32_t);

}  // namespace optimcore::detail::cpu
