// Hopper's instructions for matrix products: mbarriers, the tensor memory accelerator (TMA) and
// warpgroup matrix multiply-accumulate (wgmma). Addresses in shared memory are 32-bit offsets.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "core/macros.h"

namespace optimcore::detail::cuda::hopper {

using Shared = std::uint32_t;

/// Everything moves in blocks of 64 × 64 float16. A row is then 128 bytes, which is the span of
/// TMA's widest swizzle: the 16-byte piece `p` of row `r` lies at place `p ^ (r % 8)`.
inline constexpr int kBlock = 64;
inline constexpr int kRowBytes = 2 * kBlock;
inline constexpr int kBlockBytes = kBlock * kRowBytes;

OPTIMCORE_DEVICE_INLINE Shared swizzled(int row, int piece) {
  return row * kRowBytes + (piece ^ row % 8) * 16;
}

struct Barrier {
  Shared address;

  OPTIMCORE_DEVICE_INLINE void initialize(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" : : "r"(address), "r"(arrivals));
  }
  /// The phase then also needs `bytes` from TMA.
  OPTIMCORE_DEVICE_INLINE void arrive_and_expect(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :
                 : "r"(address), "r"(bytes)
                 : "memory");
  }
  /// At the same barrier of the cluster's thread block `rank`.
  OPTIMCORE_DEVICE_INLINE void arrive_in(int rank) const {
    asm volatile(
        "{.reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
        "mbarrier.arrive.shared::cluster.b64 _, [remote];}"
        :
        : "r"(address), "r"(rank)
        : "memory");
  }
  /// Until the phase of this parity is complete.
  OPTIMCORE_DEVICE_INLINE void wait(int parity) const {
    asm volatile(
        "{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
        "@!done bra again;}"
        :
        : "r"(address), "r"(parity)
        : "memory");
  }
};

/// A block's first element in a stack of matrices.
struct Corner {
  int matrix, row, column;

  OPTIMCORE_DEVICE_INLINE Corner transposed(bool yes = true) const {
    return {matrix, yes ? column : row, yes ? row : column};
  }
};

/// Whatever lies outside the matrix reads as zero.
OPTIMCORE_DEVICE_INLINE void load_block(Shared to, const CUtensorMap& map, Corner at,
                                        Barrier done) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4}], [%5];"
      :
      : "r"(to), "l"(&map), "r"(at.column), "r"(at.row), "r"(at.matrix), "r"(done.address)
      : "memory");
}

/// The same, into both thread blocks of the cluster.
OPTIMCORE_DEVICE_INLINE void multicast_block(Shared to, const CUtensorMap& map, Corner at,
                                             Barrier done) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;"
      :
      : "r"(to), "l"(&map), "r"(at.column), "r"(at.row), "r"(at.matrix), "r"(done.address),
        "h"(std::uint16_t{0b11})
      : "memory");
}

/// Whatever lies outside the matrix is dropped.
OPTIMCORE_DEVICE_INLINE void store_block(const CUtensorMap& map, Corner at, Shared from) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];"
      "cp.async.bulk.commit_group;"
      :
      : "l"(&map), "r"(at.column), "r"(at.row), "r"(at.matrix), "r"(from)
      : "memory");
}

/// Until this thread's stores no longer need their shared memory.
OPTIMCORE_DEVICE_INLINE void await_stores_read() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}
OPTIMCORE_DEVICE_INLINE void await_stores() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}
/// Makes this thread's writes to shared memory visible to TMA.
OPTIMCORE_DEVICE_INLINE void fence_for_tma() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

OPTIMCORE_DEVICE_INLINE void sync_warpgroup(int warpgroup) {
  asm volatile("bar.sync %0, 128;" : : "r"(1 + warpgroup) : "memory");
}
OPTIMCORE_DEVICE_INLINE void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

/// A warp moves four 8 × 8 matrices, each spread over one register of all its threads. Thread `t`
/// gives the address of row `t % 8` of matrix `t / 8`.
OPTIMCORE_DEVICE_INLINE void load_matrices(std::uint32_t* r, Shared from) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(from)
               : "memory");
}
OPTIMCORE_DEVICE_INLINE void store_matrices(Shared to, const std::uint32_t* r) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(to), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3])
               : "memory");
}
OPTIMCORE_DEVICE_INLINE void store_matrices_transposed(Shared to, const std::uint32_t* r) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(to), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3])
               : "memory");
}

/// How wgmma finds adjacent swizzled blocks: their address, the distance between blocks, and that
/// between groups of eight rows, all in units of 16 bytes.
OPTIMCORE_DEVICE_INLINE std::uint64_t descriptor(Shared blocks) {
  constexpr std::uint64_t kSwizzle128 = 1;
  return (blocks & 0x3FFFF) / 16 | std::uint64_t{kBlockBytes / 16} << 16 |
         std::uint64_t{8 * kRowBytes / 16} << 32 | kSwizzle128 << 62;
}

/// The accumulators that each thread of a warpgroup holds of one block.
inline constexpr int kSumsPerBlock = kBlock * kBlock / 128;

// clang-format off
#define OPTIMCORE_SUMS4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define OPTIMCORE_SUMS16(i) OPTIMCORE_SUMS4(i), OPTIMCORE_SUMS4(i + 4), OPTIMCORE_SUMS4(i + 8), OPTIMCORE_SUMS4(i + 12)
#define OPTIMCORE_SUMS(block) OPTIMCORE_SUMS16(32 * block), OPTIMCORE_SUMS16(32 * block + 16)
#define OPTIMCORE_TEN(t) ",%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9"
// The other operands come first, and count as outputs, so that all widths can share their numbers.
#define OPTIMCORE_NAMES1 "%3,%4,%5,%6,%7,%8,%9" OPTIMCORE_TEN(1) OPTIMCORE_TEN(2) ",%30,%31,%32,%33,%34"
#define OPTIMCORE_NAMES2 OPTIMCORE_NAMES1 ",%35,%36,%37,%38,%39" OPTIMCORE_TEN(4) OPTIMCORE_TEN(5) ",%60,%61,%62,%63,%64,%65,%66"
#define OPTIMCORE_NAMES3 OPTIMCORE_NAMES2 ",%67,%68,%69" OPTIMCORE_TEN(7) OPTIMCORE_TEN(8) ",%90,%91,%92,%93,%94,%95,%96,%97,%98"
#define OPTIMCORE_NAMES4 OPTIMCORE_NAMES3 ",%99" OPTIMCORE_TEN(10) OPTIMCORE_TEN(11) OPTIMCORE_TEN(12) ",%130"
#define OPTIMCORE_WGMMA(width, names, last, ...)                                         \
  asm volatile("{.reg .pred adds; setp.ne.b32 adds, %2, 0;"                              \
               "wgmma.mma_async.sync.aligned.m64n" #width "k16.f32.f16.f16 {" names "}," \
               " %0, %1, adds, 1, 1, %" #last ", %" #last ";}"                           \
               : "+l"(a), "+l"(b), "+r"(adds), __VA_ARGS__ : "n"(int{kDepthMajor}))

/// Starts `d = a * b`, or `d += a * b` if it `adds`, for 64 rows, `kBlocks` blocks of columns and a
/// depth of 16. In both factors the depth runs along stored rows, or if `kDepthMajor` across them.
template <int kBlocks, bool kDepthMajor>
OPTIMCORE_DEVICE_INLINE void multiply_async(float* d, std::uint64_t a, std::uint64_t b, int adds) {
  if constexpr (kBlocks == 1) OPTIMCORE_WGMMA(64, OPTIMCORE_NAMES1, 35, OPTIMCORE_SUMS(0));
  if constexpr (kBlocks == 2) OPTIMCORE_WGMMA(128, OPTIMCORE_NAMES2, 67, OPTIMCORE_SUMS(0), OPTIMCORE_SUMS(1));
  if constexpr (kBlocks == 3) OPTIMCORE_WGMMA(192, OPTIMCORE_NAMES3, 99, OPTIMCORE_SUMS(0), OPTIMCORE_SUMS(1), OPTIMCORE_SUMS(2));
  if constexpr (kBlocks == 4) OPTIMCORE_WGMMA(256, OPTIMCORE_NAMES4, 131, OPTIMCORE_SUMS(0), OPTIMCORE_SUMS(1), OPTIMCORE_SUMS(2), OPTIMCORE_SUMS(3));
}
// clang-format on

OPTIMCORE_DEVICE_INLINE void begin_products() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
OPTIMCORE_DEVICE_INLINE void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
/// Until no more than `kPending` committed groups are running.
template <int kPending>
OPTIMCORE_DEVICE_INLINE void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(kPending) : "memory");
}
/// Keeps the compiler from reading an accumulator any earlier than this.
OPTIMCORE_DEVICE_INLINE void pin(float& sum) { asm volatile("" : "+f"(sum) : : "memory"); }

}  // namespace optimcore::detail::cuda::hopper
