// A persistent, warp-specialised kernel for grouped float16 products, symmetric or not.
//
// A cluster of two thread blocks takes one 256 × 256 tile of the result at a time. In each thread
// block one producer thread fills a ring of stages through TMA, and two consumer warpgroups each
// multiply a strip of 64 rows. The two thread blocks need the same columns, so each loads half of
// them and multicasts that.
//
// Of a symmetric product only the blocks on and below the diagonal are computed, and each is also
// stored transposed. A finished strip waits in registers as float16, and is stored a block at a
// time during the next tile's products, so the tensor cores do not wait for those stores.
#pragma once

#include <cuda_fp16.h>

#include "backend/cuda/launch.cuh"
#include "backend/scalars.h"
#include "products/cuda/hopper_ptx.cuh"

namespace optimcore::detail::cuda::hopper {

inline constexpr int kCluster = 2;
inline constexpr int kConsumers = 2;
inline constexpr int kBlockThreads = 128 * (kConsumers + 1);
inline constexpr int kTileBlocks = kCluster * kConsumers;
inline constexpr int kTileSize = kTileBlocks * kBlock;

// Shared memory has the stages, then two blocks for each consumer's stores, and then the barriers.
// A stage has a block of `left` for each consumer, and then the tile's blocks of `right`.
inline constexpr int kStages = 4;
inline constexpr int kStageBytes = (kConsumers + kTileBlocks) * kBlockBytes;
inline constexpr int kStoresAt = kStages * kStageBytes;
inline constexpr int kBarriersAt = kStoresAt + kConsumers * 2 * kBlockBytes;
inline constexpr int kSwizzleAlignment = 1024;
inline constexpr int kSharedBytes = kBarriersAt + 2 * kStages * 8 + kSwizzleAlignment;

/// The addend follows the factors through the stages, this many blocks of each strip at a time.
inline constexpr int kAddendBlocks = 2;

/// One product of stacks.
struct Problem {
  CUtensorMap left, right, addend, out;  ///< Of the matrices as they are stored.
  int rows, columns, depth;
  int tiles_down, tiles_across, tiles_per_matrix;
  int end_tile;  ///< Counted through all problems.
  float alpha, beta;
  bool depth_major;  ///< `left` is stored transposed. Otherwise `right` is.
  bool symmetric, has_addend;
};

/// They travel as the kernel's argument, which makes a launch slower the larger it is.
struct Problems {
  static constexpr int kCapacity = 12;

  Problem list[kCapacity];
  int tiles;
  /// With few waves of tiles, much of the last one is idle. So diagonal tiles, which are shorter,
  /// then come last in their problem, and every other wave takes the clusters in reverse.
  bool evens_out;
};

struct Tile {
  const Problem* problem;
  Corner corner;

  OPTIMCORE_DEVICE_INLINE int blocks_across() const {
    return min(kTileBlocks, (problem->columns - corner.column + kBlock - 1) / kBlock);
  }
  /// A consumer's strip. On the diagonal strips get longer downwards, so the first thread block
  /// takes the outer two, and the other the inner two.
  OPTIMCORE_DEVICE_INLINE Corner strip(int consumer) const {
    const int rank = blockIdx.x % kCluster;
    const int number = consumer == 0 ? rank : kTileBlocks - 1 - rank;
    return {corner.matrix, corner.row + number * kBlock, corner.column};
  }
  OPTIMCORE_DEVICE_INLINE int blocks_in(Corner strip) const {
    if (strip.row >= problem->rows) return 0;
    const int to_diagonal = (strip.row - strip.column) / kBlock + 1;
    return problem->symmetric ? min(to_diagonal, blocks_across()) : blocks_across();
  }
  OPTIMCORE_DEVICE_INLINE int addend_stages() const {
    return problem->has_addend ? (blocks_across() + kAddendBlocks - 1) / kAddendBlocks : 0;
  }
};

/// Calls `use(tile)` for this cluster's tiles. Those that run at the same time share their factors
/// in the L2 cache, as the shorter side counts fastest.
template <class Use>
OPTIMCORE_DEVICE_INLINE void for_each_tile(const Problems& problems, Use use) {
  const int clusters = gridDim.x / kCluster;
  int current = 0, first = 0, place = blockIdx.x / kCluster;
  for (int wave = 0; wave + place < problems.tiles; wave += clusters) {
    const int tile = wave + place;
    if (problems.evens_out) place = clusters - 1 - place;
    while (tile >= problems.list[current].end_tile) first = problems.list[current++].end_tile;
    const Problem& p = problems.list[current];
    const bool sorts = p.symmetric && problems.evens_out;
    const int each = p.tiles_per_matrix - (sorts ? p.tiles_down : 0);
    const int on_diagonal = tile - first - (p.end_tile - first) / p.tiles_per_matrix * each;
    int matrix = (tile - first) / max(each, 1), row = 0, column = tile - first - matrix * each;
    if (on_diagonal >= 0) {
      matrix = on_diagonal / p.tiles_down;
      row = column = on_diagonal % p.tiles_down;
    } else if (p.symmetric) {
      while (column > row) column -= ++row;
      row += sorts;
    } else if (p.tiles_down < p.tiles_across) {
      row = column % p.tiles_down;
      column /= p.tiles_down;
    } else {
      row = column / p.tiles_across;
      column %= p.tiles_across;
    }
    use(Tile{&p, {matrix, row * kTileSize, column * kTileSize}});
  }
}

/// A place in the ring of stages. Producers and consumers all go round it in the same way.
struct Stage {
  Shared memory;
  std::uint32_t turn = 0;

  OPTIMCORE_DEVICE_INLINE Shared block(int k) const {
    return memory + turn % kStages * kStageBytes + k * kBlockBytes;
  }
  OPTIMCORE_DEVICE_INLINE Barrier full() const {
    return {memory + kBarriersAt + turn % kStages * 8};
  }
  OPTIMCORE_DEVICE_INLINE Barrier empty() const { return {full().address + kStages * 8}; }

  /// Waits until the consumers of both thread blocks are done with it, as either may fill it.
  OPTIMCORE_DEVICE_INLINE void begin_filling(int blocks) const {
    empty().wait(~(turn / kStages) & 1);
    full().arrive_and_expect(blocks * kBlockBytes);
  }
  OPTIMCORE_DEVICE_INLINE void await_filled() const { full().wait(turn / kStages & 1); }
  /// Each consumer warp calls it.
  OPTIMCORE_DEVICE_INLINE void release() const {
    if (threadIdx.x % 32 < kCluster) empty().arrive_in(threadIdx.x % 32);
  }
};

OPTIMCORE_DEVICE_INLINE void produce(const Tile& tile, Stage& stage) {
  const Problem& p = *tile.problem;
  const int matrix = tile.corner.matrix, across = tile.blocks_across();
  const Corner strips[kConsumers] = {tile.strip(0), tile.strip(1)};
  const int lengths[kConsumers] = {tile.blocks_in(strips[0]), tile.blocks_in(strips[1])};
  for (int depth = 0; depth < p.depth; depth += kBlock, ++stage.turn) {
    stage.begin_filling((lengths[0] > 0) + (lengths[1] > 0) + across);
    OPTIMCORE_UNROLL
    for (int c = 0; c < kConsumers; ++c) {
      const Corner at = Corner{matrix, strips[c].row, depth}.transposed(p.depth_major);
      if (lengths[c] > 0) load_block(stage.block(c), p.left, at, stage.full());
    }
    for (int b = blockIdx.x % kCluster; b < across; b += kCluster) {
      const Corner at{matrix, tile.corner.column + b * kBlock, depth};
      multicast_block(stage.block(kConsumers + b), p.right, at.transposed(p.depth_major),
                      stage.full());
    }
  }
  for (int part = 0; part < tile.addend_stages(); ++part, ++stage.turn) {
    const int first = part * kAddendBlocks;
    const auto count = [&](int c) { return max(0, min(lengths[c] - first, kAddendBlocks)); };
    stage.begin_filling(count(0) + count(1));
    OPTIMCORE_UNROLL
    for (int c = 0; c < kConsumers; ++c) {
      for (int b = 0; b < count(c); ++b) {
        const Corner at{matrix, strips[c].row, strips[c].column + (first + b) * kBlock};
        load_block(stage.block(c * kAddendBlocks + b), p.addend, at, stage.full());
      }
    }
  }
}

/// One consumer warpgroup. Each warp holds 16 rows of its strip, as 8 × 8 matrices: first the upper
/// and the lower one of columns 0 to 7, and so on.
class Consumer {
 public:
  OPTIMCORE_DEVICE_INLINE Consumer(Shared memory, int number) : stage_{memory}, number_(number) {}

  OPTIMCORE_DEVICE_INLINE void consume(const Tile& tile) {
    const int blocks = tile.blocks_in(tile.strip(number_));
    if (blocks == 4) return take_strip<4>(tile);
    if (blocks == 3) return take_strip<3>(tile);
    if (blocks == 2) return take_strip<2>(tile);
    if (blocks == 1) return take_strip<1>(tile);
    const int steps = (tile.problem->depth + kBlock - 1) / kBlock;
    for (int step = 0; step < steps + tile.addend_stages(); ++step) skip_stage();
  }

  OPTIMCORE_DEVICE_INLINE void finish() {
    while (unstored_ > 0) store_next_block();
    await_stores();
  }

 private:
  static constexpr int kPairsPerBlock = kSumsPerBlock / 2;

  template <int kBlocks>
  OPTIMCORE_DEVICE_INLINE void take_strip(const Tile& tile) {
    const Problem& p = *tile.problem;
    float sums[kBlocks * kSumsPerBlock] = {};
    p.depth_major ? multiply<kBlocks, true>(p, sums) : multiply<kBlocks, false>(p, sums);
    const float alpha = p.alpha, beta = p.beta;
    const bool has_addend = p.has_addend;
    OPTIMCORE_UNROLL
    for (int b = 0; b < kBlocks; ++b) {
      std::uint32_t* pairs = results_ + b * kPairsPerBlock;
      if (has_addend) {
        load_addend(pairs, b % kAddendBlocks, b + 1 == kBlocks);
      } else {
        OPTIMCORE_UNROLL
        for (int i = 0; i < kPairsPerBlock; ++i) pairs[i] = 0;
      }
      OPTIMCORE_UNROLL
      for (int i = 0; i < kPairsPerBlock; ++i) {
        const float* sum = sums + b * kSumsPerBlock + 2 * i;
        const float2 addend = __half22float2(reinterpret_cast<const __half2&>(pairs[i]));
        reinterpret_cast<__half2&>(pairs[i]) = __floats2half2_rn(
            fmaf(alpha, sum[0], beta * addend.x), fmaf(alpha, sum[1], beta * addend.y));
      }
    }
    if (kBlocks <= kAddendBlocks && tile.addend_stages() > 1) skip_stage();
    out_ = &p.out;
    symmetric_ = p.symmetric;
    strip_ = tile.strip(number_);
    unstored_ = kBlocks;
  }

  /// Also stores the last strip's results.
  template <int kBlocks, bool kDepthMajor>
  OPTIMCORE_DEVICE_INLINE void multiply(const Problem& p, float* sums) {
    constexpr int kSlice = 16;  // The depth of one wgmma.
    constexpr int kSliceBytes = kDepthMajor ? kSlice * kRowBytes : kSlice * 2;
    const int steps = (p.depth + kBlock - 1) / kBlock;
    Stage previous = stage_;
    int step = 0;
    OPTIMCORE_NO_UNROLL
    do {
      stage_.await_filled();
      const std::uint64_t a = descriptor(stage_.block(number_));
      const std::uint64_t b = descriptor(stage_.block(kConsumers));
      begin_products();
      OPTIMCORE_UNROLL
      for (int k = 0; k < kBlock / kSlice; ++k) {
        const int offset = k * kSliceBytes / 16;
        multiply_async<kBlocks, kDepthMajor>(sums, a + offset, b + offset, k > 0 || step > 0);
      }
      commit_products();
      await_products<1>();
      if (step > 0) previous.release();
      previous = stage_;
      ++stage_.turn;
      // All thread blocks store at about the same time, so each step would be too often for L2.
      if (unstored_ > 0 && step % 2 == 0) store_next_block();
    } while (++step < steps);
    while (unstored_ > 0) store_next_block();
    await_products<0>();
    OPTIMCORE_UNROLL
    for (int i = 0; i < kBlocks * kSumsPerBlock; ++i) pin(sums[i]);
    previous.release();
  }

  OPTIMCORE_DEVICE_INLINE void skip_stage() {
    stage_.await_filled();
    stage_.release();
    ++stage_.turn;
  }

  /// Where this thread's row of the four matrices for `columns` (a multiple of 16) lies in a block.
  static OPTIMCORE_DEVICE_INLINE Shared place(int columns, bool transposed) {
    const int lane = threadIdx.x % 32;
    const int down = threadIdx.x / 32 % 4 * 2 + lane / 8 % 2, across = columns / 8 + lane / 16;
    return transposed ? swizzled(across * 8 + lane % 8, down)
                      : swizzled(down * 8 + lane % 8, across);
  }

  /// Reads this strip's block `b` of the stage.
  OPTIMCORE_DEVICE_INLINE void load_addend(std::uint32_t* pairs, int b, bool is_last) {
    if (b == 0) stage_.await_filled();
    const Shared block = stage_.block(number_ * kAddendBlocks + b);
    OPTIMCORE_UNROLL
    for (int i = 0; i < kPairsPerBlock; i += 4)
      load_matrices(pairs + i, block + place(4 * i, false));
    if (b + 1 < kAddendBlocks && !is_last) return;
    fence_for_tma();  // The next load must not overtake these reads.
    __syncwarp();
    stage_.release();
    ++stage_.turn;
  }

  /// Pair `i` of a block. Indexing by `block` would move the array from registers to memory.
  OPTIMCORE_DEVICE_INLINE std::uint32_t result(int block, int i) const {
    const std::uint32_t a = results_[i], b = results_[i + kPairsPerBlock];
    const std::uint32_t c = results_[i + 2 * kPairsPerBlock], d = results_[i + 3 * kPairsPerBlock];
    return select(block < 2, select(block == 0, a, b), select(block == 2, c, d));
  }

  OPTIMCORE_DEVICE_INLINE void store_next_block() {
    const Shared block = stage_.memory + kStoresAt + number_ * 2 * kBlockBytes;
    const Shared mirror = block + kBlockBytes;
    const Corner at{strip_.matrix, strip_.row, strip_.column + --unstored_ * kBlock};
    const bool is_mirrored = symmetric_ && at.row != at.column;
    const bool leads = threadIdx.x % 128 == 0;
    if (leads) await_stores_read();
    sync_warpgroup(number_);
    OPTIMCORE_UNROLL
    for (int i = 0; i < kPairsPerBlock; i += 4) {
      const std::uint32_t pairs[] = {result(unstored_, i), result(unstored_, i + 1),
                                     result(unstored_, i + 2), result(unstored_, i + 3)};
      store_matrices(block + place(4 * i, false), pairs);
      if (is_mirrored) store_matrices_transposed(mirror + place(4 * i, true), pairs);
    }
    fence_for_tma();
    sync_warpgroup(number_);
    if (leads) store_block(*out_, at, block);
    if (leads && is_mirrored) store_block(*out_, at.transposed(), mirror);
  }

  Stage stage_;
  int number_;

  // The blocks that are yet to be stored, as pairs of float16, and where they go.
  std::uint32_t results_[kTileBlocks * kPairsPerBlock] = {};
  int unstored_ = 0;
  const CUtensorMap* out_ = nullptr;
  bool symmetric_ = false;
  Corner strip_{};
};

__global__ void __launch_bounds__(kBlockThreads, 1)
    multiply_tiles(const __grid_constant__ Problems problems) {
  extern __shared__ char unaligned[];
  const Shared memory =
      (static_cast<Shared>(__cvta_generic_to_shared(unaligned)) + kSwizzleAlignment - 1) /
      kSwizzleAlignment * kSwizzleAlignment;
  if (threadIdx.x < kStages) {
    const Stage stage{memory, threadIdx.x};
    stage.full().initialize(1);
    stage.empty().initialize(kCluster * kConsumers * 4);
    fence_for_tma();
  }
  sync_cluster();
  await_previous_grid();

  // The shuffle tells the compiler that a whole warp takes the same branch.
  const int warpgroup = __shfl_sync(~0U, threadIdx.x / 128, 0);
  if (warpgroup == kConsumers) {
    // The producer's warpgroup hands most of its registers to the consumers.
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    Stage stage{memory};
    if (threadIdx.x % 128 == 0) for_each_tile(problems, [&](const Tile& t) { produce(t, stage); });
    __syncwarp();
    sync_cluster();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    Consumer consumer(memory, warpgroup);
    for_each_tile(problems, [&](const Tile& tile) { consumer.consume(tile); });
    consumer.finish();
    sync_cluster();  // Neither may leave while the other can still signal its barriers.
  }
}

}  // namespace optimcore::detail::cuda::hopper
