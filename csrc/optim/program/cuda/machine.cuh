// CUDA's machine (optim/program/interpreter.h). A warp takes a chunk by itself. Each thread keeps
// its lanes of the last result in hardware registers, and the program's registers lie in shared
// memory, as they are indexed at run time.
#pragma once

#include "backend/cuda/access.cuh"
#include "backend/cuda/accumulator.cuh"
#include "optim/program/cuda/shared_memory.h"
#include "optim/program/interpreter.h"
#include "optim/program/scalar_kernels.h"

namespace optimcore::detail::cuda {

/// A warp's shared memory.
constexpr int machine_bytes(const program::ProgramPass& pass) {
  const int scalars =
      (pass.used_scalar_count + program::kScalarsInRegister - 1) / program::kScalarsInRegister;
  return register_offset(pass.registers + scalars);
}

/// Its lanes are 32 elements apart. int8 blocks follow the weight's memory order, which is not a
/// tile's.
template <class DTypes, int kDepth>
struct AccessInAnyOrder : Access<DTypes, program::kOperands, 1, kDepth> {
  int operand;

  template <int kBlock, class Word>
  OPTIMCORE_DEVICE_INLINE Lanes<std::uint32_t, 1> per_block(const Word* values) const {
    const std::int64_t* strides = strides_of(this->entry, this->stride_table, operand);
    const std::int64_t index = this->range.first;
    return values[(strides != nullptr ? strided_offset(strides, index) : index) / kBlock];
  }
};

template <class T, class Policy>
class Machine {
  using Instruction = program::Instruction;
  static constexpr int kLanes = program::kRegisterBytes / sizeof(T) / 32, kHalf = kLanes / 2;
  static constexpr int kOwn = -1;  ///< The machine's own register.

 public:
  using Real = T;
  using V = Lanes<T, kLanes>;

  OPTIMCORE_DEVICE_INLINE Machine(const program::ProgramPass& pass, char* memory)
      : pass_(pass), memory_(memory) {}

  static OPTIMCORE_DEVICE_INLINE std::int64_t offset_in(const std::int64_t* strides,
                                                        std::int64_t index) {
    return strided_offset(strides, index);
  }
  static OPTIMCORE_DEVICE_INLINE bool is_leader() { return lane() == 0; }
  OPTIMCORE_DEVICE_INLINE int length() const { return length_; }

  OPTIMCORE_DEVICE_INLINE void open(const program::Operands& operands, const T* scalars) {
    entry_ = operands.entry;
    has_vectors_ = sizeof(T) == sizeof(float) && operands.has_vectors;
#pragma unroll 1
    for (int k = lane(); k < pass_.used_scalar_count; k += 32) {
      auto* place = reinterpret_cast<Half*>(memory_ + scalar_offset(pass_.registers, k));
      place[0] = place[32] =
          __builtin_bit_cast(Half, Lanes<T, kHalf>(scalars[pass_.used_scalars[k]]));
    }
    list_prefetched();
    __syncwarp();
    if (tally().is_on()) tally().totals[0] = tally().totals[32] = 0;
  }

  OPTIMCORE_DEVICE_INLINE void move_to(const program::Walk& walk, int batch) {
    const auto length_of = [&](int k) {
      return k + 1 < walk.batches ? walk.length : walk.last_length;
    };
    first_ = walk.first + batch * walk.step;
    length_ = length_of(batch);
    // Loads are instructions, which run one after another. This has all their data on its way. A
    // pass that only reads has little in flight, and so looks one batch ahead.
    if (pass_.is_final || batch == 0) prefetch_batch(first_, length_);
    if (!pass_.is_final && batch + 1 < walk.batches)
      prefetch_batch(first_ + walk.step, length_of(batch + 1));
  }

  /// As `lowered` has it, `to` is for the result of the instruction before. Most instructions
  /// neither put nor fetch, which one comparison finds.
  OPTIMCORE_DEVICE_INLINE void begin(const Instruction& i) {
    constexpr std::uint32_t kNeither = std::uint32_t{program::kLast} << 16 | program::kNowhere << 8;
    if (__builtin_expect(reinterpret_cast<const std::uint32_t&>(i) >= kNeither, 1)) return;
    if (i.to != program::kNowhere) put(i.to, last_);
    if (i.x != program::kLast) last_ = operand(i.x);
  }

  template <int kCount, class Formula>
  OPTIMCORE_DEVICE_INLINE void apply(const Instruction& i, Formula formula) {
    last_ = formula(last_, kCount > 1 ? operand(i.y) : last_, kCount > 2 ? operand(i.z) : last_);
  }

  /// These are long, so the lanes take turns in one copy of each.
  OPTIMCORE_DEVICE_INLINE void elementary(const Instruction& i) {
    V y = program::is_binary_elementary(i.op) ? operand(i.y) : last_;
#pragma unroll 1
    for (int turn = 0; turn < kLanes; ++turn) {
      const T result = program::elementary_function(i.op, last_.v[0], y.v[0]);
      last_ = each_lane<kLanes>(
          [&](int k) { return k + 1 < kLanes ? last_.v[(k + 1) % kLanes] : result; });
      y = each_lane<kLanes>([&](int k) { return y.v[(k + 1) % kLanes]; });
    }
  }

  template <class Read>
  OPTIMCORE_DEVICE_INLINE void load(int operand, Read read) {
    if (with_vector([&](const auto& at) { last_ = read(at); })) return;
    __syncwarp();
    for_each_scalar_access(operand, [&](const auto& at, int first) {
      const auto x = read(at);
#pragma unroll
      for (int d = 0; d < kDepth; ++d) element(kOwn, first + 32 * d) = x.v[d];
    });
    __syncwarp();
    last_ = get(kOwn);
  }

  template <class Write>
  OPTIMCORE_DEVICE_INLINE void store(Write write) {
    if (with_vector([&](const auto& at) { write(at, last_); })) return;
    share_last();
    for_each_scalar_access(0, [&](const auto& at, int first) {
      write(at, each_lane<kDepth>([&](int d) { return element(kOwn, first + 32 * d); }));
    });
  }

  template <class Find>
  OPTIMCORE_DEVICE_INLINE void gather(Find find) {
    const auto read = [&](const auto& at) {
      const program::Stretch<T> from = find(at.range.first, true);
      __builtin_assume(__isGlobal(from.data));
      last_ = from.is_repeated
                  ? V(*from.data)
                  : __builtin_bit_cast(V, *reinterpret_cast<const Vector<T, kLanes>*>(from.data));
    };
    if (with_vector(read)) return;
    __syncwarp();
#pragma unroll 2
    for (int at = lane(); at < length_; at += 32) element(kOwn, at) = *find(first_ + at).data;
    __syncwarp();
    last_ = get(kOwn);
  }

  template <class Find>
  OPTIMCORE_DEVICE_INLINE void scatter(Find find) {
    const auto write = [&](const auto& at) {
      using Whole = Vector<T, kLanes>;
      *reinterpret_cast<Whole*>(find(at.range.first, true).data) = __builtin_bit_cast(Whole, last_);
    };
    if (with_vector(write)) return;
    share_last();
#pragma unroll 1
    for (int at = lane(); at < length_; at += 32) *find(first_ + at).data = element(kOwn, at);
  }

  OPTIMCORE_DEVICE_INLINE void fill(int z, T value) { put(z, value); }

  template <int kCount, class Change>
  OPTIMCORE_DEVICE_INLINE void update(int z, T pad, Change change) {
    V held[kCount];
#pragma unroll
    for (int r = 0; r < kCount; ++r) held[r] = get(z + r);
    change(held, padded(pad));
#pragma unroll
    for (int r = 0; r < kCount; ++r) put(z + r, held[r]);
  }

  /// Teams of threads take a segment each.
  template <class Put>
  OPTIMCORE_DEVICE_INLINE void reduce(int z, program::Segments segments, bool is_max, Put deliver) {
    const auto combine = [&](T a, T b) { return is_max ? maximum(a, b) : a + b; };
    const T nothing = is_max ? -kInfinity : 0;
    const auto across_team = [&](T result, int team) {
      for (int distance = team / 2; distance > 0; distance /= 2)
        result = combine(result, __shfl_xor_sync(~0U, result, distance));
      return result;
    };
    if (z == program::kLast && segments.count == 1 && !is_max) {
      const V x = padded(0);
      T sum = x.v[0];
#pragma unroll
      for (int k = 1; k < kLanes; ++k) sum += x.v[k];
      sum = warp_reduce<Sum>(sum);
      if (is_leader()) deliver(0, sum);
      return;
    }
    z == program::kLast ? share_last() : __syncwarp();
    const int shift = segments.count > 16 ? 0 : __clz(segments.count - 1) - 27, team = 1 << shift;
#pragma unroll 1
    for (int first = 0; first < segments.count; first += 32 >> shift) {
      const int j = first + (lane() >> shift), member = lane() & (team - 1);
      const int start = segments.length == 1 ? j : segments.first(j);
      T result = nothing;
#pragma unroll 1
      for (int k = member; k < segments.length && j < segments.count; k += team)
        result =
            combine(result, element(z == program::kLast ? kOwn : z, start + k * segments.stride));
      result = across_team(result, team);
      if (member == 0 && j < segments.count) deliver(j, result);
    }
  }

  // Both reducers' accumulators hold the same, so one's bytes serve as the other's.
  OPTIMCORE_DEVICE_INLINE void clear_sum(int z) { accumulator<Sum>(z) = {}; }

  template <class Reducer>
  OPTIMCORE_DEVICE_INLINE void add(int z) {
    Accumulator<Reducer> sum = accumulator<Reducer>(z);
    sum.add(padded(0));
    accumulator<Reducer>(z) = sum;
  }

  OPTIMCORE_DEVICE_INLINE void save_sum(int z, double* total) const {
    save(accumulator<Sum>(z).total(), total);
  }

  struct WarpTally {
    double* totals;  ///< This thread's first. Its second is 32 further on.
    bool on;

    OPTIMCORE_DEVICE_INLINE bool is_on() const { return on; }
    template <class X>
    OPTIMCORE_DEVICE_INLINE void add(int k, X x) const {
      add_reported_squares(totals[32 * k], x);
    }
  };

  OPTIMCORE_DEVICE_INLINE WarpTally tally() const {
    return {reinterpret_cast<double*>(memory_) + lane(), pass_.pass.tallies[0] != nullptr};
  }
  OPTIMCORE_DEVICE_INLINE void save_tally(double* first, double* second) const {
    save(tally().totals[0], first);
    save(tally().totals[32], second);
  }

 private:
  using Types = std::conditional_t<sizeof(T) == 8, DTypes<DType::float64>, MixedDTypes>;
  using Half = Vector<T, kHalf>;
  /// Accesses in flight without vectors. Quantising needs a thread's lanes to be adjacent.
  static constexpr int kDepth = Policy::kIsCompressed ? 1 : kHalf;

  static OPTIMCORE_DEVICE_INLINE int lane() { return threadIdx.x % 32; }

  static OPTIMCORE_DEVICE_INLINE void save(double own, double* total) {
    const double sum = warp_reduce<Sum>(own);
    if (is_leader()) *total = sum;
  }

  OPTIMCORE_DEVICE_INLINE Half* halves(int number) const {
    return reinterpret_cast<Half*>(memory_ + register_offset(number));
  }
  OPTIMCORE_DEVICE_INLINE T& element(int number, unsigned at) const {
    return halves(number)[at / kHalf % 2 * 32 + at / kLanes].v[at % kHalf];
  }
  static OPTIMCORE_DEVICE_INLINE V lanes_at(const Half* place) {
    const Half parts[] = {place[0], place[32]};
    return each_lane<kLanes>([&](int k) { return parts[k / kHalf].v[k % kHalf]; });
  }
  OPTIMCORE_DEVICE_INLINE V get(int number) const { return lanes_at(halves(number) + lane()); }
  /// As `lowered` gives it.
  OPTIMCORE_DEVICE_INLINE V operand(unsigned place) const {
    return lanes_at(reinterpret_cast<const Half*>(memory_ + (place + (place & 1) * to_own_place_)));
  }
  OPTIMCORE_DEVICE_INLINE void put(int number, V x) const {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      halves(number)[32 * h + lane()] =
          __builtin_bit_cast(Half, each_lane<kHalf>([&](int k) { return x.v[h * kHalf + k]; }));
    }
  }
  template <class Reducer>
  OPTIMCORE_DEVICE_INLINE Accumulator<Reducer>& accumulator(int z) const {
    static_assert(sizeof(Accumulator<Reducer>) == sizeof(Half));
    return reinterpret_cast<Accumulator<Reducer>&>(halves(z)[lane()]);
  }

  /// Lets all threads read the last result, in the machine's own register.
  OPTIMCORE_DEVICE_INLINE void share_last() const {
    __syncwarp();
    put(kOwn, last_);
    __syncwarp();
  }

  /// The last result, with `pad` beyond the batch's end.
  OPTIMCORE_DEVICE_INLINE V padded(T pad) const {
    if (length_ == 32 * kLanes) return last_;
    return each_lane<kLanes>(
        [&](int k) { return lane() * kLanes + k < length_ ? last_.v[k] : pad; });
  }

  struct alignas(16) Prefetched {
    const char* data;
    int element_bytes;
  };
  OPTIMCORE_DEVICE_INLINE Prefetched* prefetched() const {
    return reinterpret_cast<Prefetched*>(memory_ + kTallyBytes);
  }

  OPTIMCORE_DEVICE_INLINE void list_prefetched() {
    const int k = lane();
    const bool is_read =
        (pass_.operands_read >> k & 1) != 0 && entry_->dense && entry_->data[k] != nullptr;
    const unsigned all = __ballot_sync(~0U, is_read);
    if (is_read)
      prefetched()[__popc(all & ((1U << k) - 1))] = {entry_->data[k], size_of(entry_->dtype[k])};
    prefetched_count_ = __popc(all);
  }

  /// Each half of the warp takes an operand at a time.
  OPTIMCORE_DEVICE_INLINE void prefetch_batch(std::int64_t first, int length) const {
#pragma unroll 1
    for (int k = lane() / 16; k < prefetched_count_; k += 2) {
      const auto [data, size] = prefetched()[k];
      if (const int at = lane() % 16 * 64; at < length * size)
        prefetch_line(data + first * size + at);
    }
    __syncwarp();
  }

  /// If this batch allows it, calls `use` with an access to the thread's own lanes.
  template <class Use>
  OPTIMCORE_DEVICE_INLINE bool with_vector(Use use) const {
    if constexpr (kLanes == program::kVectorLanes) {
      if (has_vectors_ && length_ % kLanes == 0) {
        const int at = lane() * kLanes;
        using At = Access<Types, program::kOperands, kLanes, 1>;
        if (at < length_) use(At{*entry_, nullptr, {first_ + at, 0, at, 0, length_}});
        return true;
      }
    }
    return false;
  }

  /// Calls `use(access, first)`, where `first` is the place of its first lane in the batch.
  template <class Use>
  OPTIMCORE_DEVICE_INLINE void for_each_scalar_access(int operand, Use use) const {
#pragma unroll 1
    for (int at = lane(); at < length_; at += 32 * kDepth) {
      const ThreadRange range{first_ + at, 32, at, 32, length_};
      use(AccessInAnyOrder<Types, kDepth>{{*entry_, pass_.pass.stride_table, range}, operand}, at);
    }
  }

  const program::ProgramPass& pass_;
  char* memory_;
  unsigned to_own_place_ = lane() * kHalfLaneBytes - 1;
  const TensorEntry<program::kOperands>* entry_;
  int prefetched_count_;
  std::int64_t first_;
  int length_;
  bool has_vectors_;
  V last_ = T(0);
};

}  // namespace optimcore::detail::cuda
