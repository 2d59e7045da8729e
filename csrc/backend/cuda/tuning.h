// Tuning constants, measured on an H100.
#pragma once

#include <cstdint>

#include "backend/dtypes.h"

namespace optimcore::detail::cuda {

inline constexpr int kThreads = 256;

/// Elements in one vector access: 16 bytes of float32.
inline constexpr int kVector = 4;

/// 16 bytes of 16-bit data, which compressed state and group norm's forward pass take.
inline constexpr int kWideVector = 8;

/// The most blocks in a cluster.
inline constexpr int kLargestCluster = 8;

/// Blocks that must fit one multiprocessor, which caps registers. Rare dtype combinations may
/// spill.
inline constexpr int kResidentBlocks = 4;

/// Small blocks that run in order keep memory traffic in a narrow window, which DRAM likes.
/// Compressed state has so few bytes that its blocks take more elements.
template <class K>
inline constexpr std::uint32_t kMapChunk = [] {
  if constexpr (requires { K::kChunk; }) return static_cast<int>(K::kChunk);
  if (K::kSpecialize == Specialize::bfloat16) return kThreads * kVector * 8;
  return kThreads * kVector * (K::kDepth > 2 ? K::kDepth : 2);
}();

/// A reducing block ends in a fence and an atomic, so it takes more.
inline constexpr std::uint32_t kReduceChunk = 16384;

/// The elements that a block of a trust-ratio rule keeps in shared memory.
inline constexpr std::uint32_t kTile = 9216;

/// Clock cycles that such a block waits for the others: many times what they need when they all
/// run.
inline constexpr long long kMaxWaitCycles = 400'000;

}  // namespace optimcore::detail::cuda
