// Staging a tile of group norm in shared memory, so that global memory is read only once.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "backend/cuda/access.cuh"
#include "group_norm/kernels.h"

namespace optimcore::detail::cuda {

/// Its rows are `tiling.row_length()` elements apart.
OPTIMCORE_DEVICE_INLINE char* staged_tile(const GroupTiling& tiling, int operand) {
  extern __shared__ uint4 staged_tiles[];
  return reinterpret_cast<char*>(staged_tiles) + (operand == kUpstream ? tiling.staged : 0);
}

/// The block starts asynchronous copies of an operand's whole tile.
template <int kBytes, bool kChannelsLast>
OPTIMCORE_DEVICE_INLINE void start_staging(const GroupNormPass& pass, const GroupTile& t,
                                           int operand) {
  constexpr int kPiece = kPieceBytes / kBytes;
  const GroupTiling& tiling = pass.tiling;
  const int pieces = tiling.row_length() / kPiece;
  const int filled = (kChannelsLast ? t.channels : t.positions) / kPiece;
  const int rows = kChannelsLast ? t.positions : t.channels;
  const std::int64_t pitch = (kChannelsLast ? tiling.channels : tiling.positions) * kBytes;
  const char* from = pass.entry.data[operand] + t.origin * kBytes;
  char* to = staged_tile(tiling, operand);
#pragma unroll 4
  for (int piece = threadIdx.x; piece < rows * pieces; piece += kThreads) {
    const int row = piece / tiling.by_pieces, column = piece - row * pieces;
    if (column >= filled) continue;
    __pipeline_memcpy_async(to + piece * kPieceBytes, from + row * pitch + column * kPieceBytes,
                            kPieceBytes);
  }
}

/// Waits for this thread's copies. A barrier must follow.
OPTIMCORE_DEVICE_INLINE void await_staging() {
  __pipeline_commit();
  __pipeline_wait_prior(0);
}

/// An `Access` that reads from the staged tiles instead. All of its accesses must exist.
template <class At>
struct StagedAccess : At {
  const GroupTiling& tiling;
  int first, stride;  ///< In elements of a staged tile.

  OPTIMCORE_DEVICE_INLINE auto read(int k) const {
    const auto parts = fetch<Vector<float, At::kWidth>>(k);
    return each_lane<At::kLanes>([&](int i) { return parts[i / At::kWidth].v[i % At::kWidth]; });
  }
  OPTIMCORE_DEVICE_INLINE auto read_bits(int k) const {
    return unpack_pairs<At::kWidth, At::kDepth>(
        fetch<Vector<std::uint32_t, At::kWidth / 2>>(k).data());
  }
  OPTIMCORE_DEVICE_INLINE auto read_half(int k) const { return from_half(read_bits(k)); }

  template <class Part>
  OPTIMCORE_DEVICE_INLINE std::array<Part, At::kDepth> fetch(int k) const {
    constexpr int kBytes = sizeof(Part) / At::kWidth;
    std::array<Part, At::kDepth> parts;
#pragma unroll
    for (int d = 0; d < At::kDepth; ++d)
      parts[d] =
          *reinterpret_cast<const Part*>(staged_tile(tiling, k) + (first + d * stride) * kBytes);
    return parts;
  }
};

}  // namespace optimcore::detail::cuda
