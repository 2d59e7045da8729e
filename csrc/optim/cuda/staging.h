// Stepping tensors whose state is on the host.
//
// Every kernel can read and write pinned memory where it lies. But it then holds the whole GPU
// while it waits for the link, and int8's small accesses use that badly. So an element-wise rule
// has its large tensors cut into pieces, which the copy engines pass through a few staging buffers.
#pragma once

#include <utility>

#include "backend/cuda/host_memory.h"
#include "optim/cuda/prepare_pieces.h"
#include "optim/stages.h"

namespace optimcore::detail {

/// Below this many elements, starting copies takes longer than reading in place.
inline constexpr std::int64_t kLeastStagedElements = 1 << 18;
/// Large enough to hide the start of each copy, and small enough to fill the pipeline quickly.
inline constexpr std::int64_t kStagingBufferBytes = 16 << 20;
/// Pieces start at a multiple of this many elements, which keeps every operand and scale aligned.
inline constexpr std::int64_t kPieceAlignment = 1 << 13;

template <class Rule>
class StagedPieces {
  static constexpr int kOperands = kStepOperands<Rule>;
  using Entry = TensorEntry<kOperands>;

 public:
  void clear() { tensors_.clear(); }
  bool empty() const { return tensors_.empty(); }

  /// Takes entry `i` if that pays, and says whether it has. Noise that follows strides cannot be
  /// cut into pieces.
  bool take(std::size_t i, const Entry& entry, const CompressedMetadata<Rule>& metadata,
            const ParameterTensors& param) {
    if (!entry.dense || entry.count < kLeastStagedElements || metadata.index_strides_at != 0)
      return false;
    unsigned on_host = param.grad_is_pinned ? 1U << kGrad : 0;
    for (const StateSlot& slot : param.slots) {
      if (const int operand = operand_of(slot); slot.is_offloaded && operand >= 0)
        on_host |= 1U << operand;
    }
    if (on_host != 0) tensors_.push_back({static_cast<std::uint32_t>(i), on_host});
    return on_host != 0;
  }

  /// `chunk_of(i)` is the chunk size of entry `i`'s kernel.
  template <class ChunkOf>
  void plan(Executor& executor, NormTracker& tracker, const std::vector<Entry>& entries,
            const std::vector<CompressedMetadata<Rule>>& metadata, ChunkOf chunk_of) {
    entries_.clear();
    pieces_.clear();
    first_chunks_.clear();
    copies_.clear();
    first_copy_.assign(1, 0);
    chunks_before_.assign(1, 0);
    if (empty()) return;
    char* buffers = executor.allocate_large(cuda::CopyPipeline::kBuffers * kStagingBufferBytes);
    for (const auto [i, on_host] : tensors_) {
      const std::int64_t size = piece_size(entries[i], on_host);
      for (std::int64_t first = 0; first < entries[i].count; first += size) {
        char* buffer =
            buffers + entries_.size() % cuda::CopyPipeline::kBuffers * kStagingBufferBytes;
        pieces_.push_back({metadata[i].scales, i, static_cast<std::uint32_t>(first)});
        add_piece(entries[i], on_host, first, size, buffer);
        const auto chunks = ceil_div(entries_.back().count, std::int64_t{chunk_of(i)});
        first_chunks_.push_back({0, static_cast<std::uint32_t>(chunks)});
        chunks_before_.push_back(chunks_before_.back() + first_chunks_.back().end);
      }
    }
    tracker.follow(tallies_, chunks_before_, [&](std::size_t k) { return pieces_[k].entry; });
    executor.stage(staged_entries_, entries_);
    executor.stage(staged_first_chunks_, first_chunks_);
    executor.stage(prepare_.pieces, pieces_);
    executor.reserve(prepare_.of_pieces, pieces_.size());
  }

  /// Calls `launch(i, pass, compressed)` for each piece of each entry `i`. The pass has that piece
  /// as its only entry, and lacks its chunk size.
  template <class Launch>
  void run([[maybe_unused]] const Executor& executor,
           [[maybe_unused]] const CompressedFor<Rule>* compressed, [[maybe_unused]] Launch launch) {
    if (empty()) return;
    if constexpr (cuda::kBuilt) {
      void* stream = executor.stream();
      if (!pipeline_ || device_ != executor.device()) pipeline_ = cuda::make_copy_pipeline();
      device_ = executor.device();
      pipeline_->start(stream);
      prepare_.of_tensors = compressed;
      if (compressed != nullptr) executor.decide(prepare_, nullptr, pieces_.size());
      for (std::size_t k = 0; k < pieces_.size(); ++k) {
        const std::span copies(copies_.data() + first_copy_[k],
                               copies_.data() + first_copy_[k + 1]);
        Pass<kOperands> pass{.entries = staged_entries_ + k,
                             .stride_table = nullptr,
                             .first_chunk = &staged_first_chunks_[k].begin,
                             .elements = entries_[k].count,
                             .entry_count = 1,
                             .chunk_count = first_chunks_[k].end,
                             .chunk_size = 0};
        if (tallies_[0] != nullptr)
          pass.tallies = {tallies_[0] + chunks_before_[k], tallies_[1] + chunks_before_[k]};
        pipeline_->upload(k, copies, stream);
        launch(pieces_[k].entry, pass, prepare_.of_pieces + k);
        pipeline_->download(k, copies, stream);
      }
      pipeline_->finish(stream);
    }
  }

 private:
  struct HostTensor {
    std::uint32_t entry;
    unsigned on_host;  ///< A bit for each operand.
  };
  struct ChunkRange {
    std::uint32_t begin, end;
  };

  static constexpr std::int64_t kScaleBytes = size_of(BlockInt8Encoding::kScaleDType);

  /// The elements in each of the fewest equal pieces that fit in a buffer.
  static std::int64_t piece_size(const Entry& entry, unsigned on_host) {
    std::int64_t block_bytes = 0;
    for (int k = 0; k < kOperands; ++k) {
      if ((on_host >> k & 1U) == 0) continue;
      block_bytes += std::int64_t{kStateBlock} * size_of(entry.dtype[k]);
      if (entry.dtype[k] == DType::int8) block_bytes += kScaleBytes;
    }
    const std::int64_t units = ceil_div(entry.count, kPieceAlignment);
    const std::int64_t most = kStagingBufferBytes / (kPieceAlignment / kStateBlock * block_bytes);
    return ceil_div(units, ceil_div(units, most)) * kPieceAlignment;
  }

  /// Lists up to `size` elements from the `first`, with what is on the host moved to `buffer`.
  void add_piece(Entry piece, unsigned on_host, std::int64_t first, std::int64_t size,
                 char* buffer) {
    piece.count = std::min(size, piece.count - first);
    const auto stage = [&](void* host, std::int64_t bytes, std::int64_t room, bool is_written) {
      copies_.push_back({host, buffer, static_cast<std::size_t>(bytes), is_written});
      return std::exchange(buffer, buffer + room);
    };
    for (int k = 0; k < kOperands; ++k) {
      if (piece.data[k] == nullptr) continue;
      const std::int64_t each = size_of(piece.dtype[k]);
      piece.data[k] += first * each;
      if ((on_host >> k & 1U) == 0) continue;
      piece.data[k] = stage(piece.data[k], piece.count * each, size * each, k != kGrad);
      if (piece.dtype[k] != DType::int8) continue;
      std::uint16_t*& scales = pieces_.back().scales[k - kMoment];
      scales = reinterpret_cast<std::uint16_t*>(
          stage(scales + first / kStateBlock, ceil_div(piece.count, kStateBlock) * kScaleBytes,
                size / kStateBlock * kScaleBytes, true));
    }
    entries_.push_back(piece);
    first_copy_.push_back(copies_.size());
  }

  std::vector<HostTensor> tensors_;
  // One for each piece.
  std::vector<Entry> entries_;
  std::vector<typename PreparePieces<Rule>::Piece> pieces_;
  std::vector<ChunkRange> first_chunks_;
  // The same, and one past the last.
  std::vector<std::size_t> first_copy_;
  std::vector<std::uint32_t> chunks_before_;

  std::vector<cuda::StagedCopy> copies_;
  const Entry* staged_entries_ = nullptr;
  const ChunkRange* staged_first_chunks_ = nullptr;
  Tallies tallies_{};
  PreparePieces<Rule> prepare_{};
  std::unique_ptr<cuda::CopyPipeline> pipeline_;
  Device device_;
};

}  // namespace optimcore::detail
