#include "core/executor.h"

#include <cstring>
#include <limits>
#include <utility>

#include "optimcore/errors.h"

namespace optimcore {

Workspace::Workspace() : contents_(std::make_unique<Contents>()) {}
Workspace::~Workspace() = default;

namespace detail {
namespace {

constexpr std::size_t kWord = 16;

/// The range of bytes, in whole words, outside which `now` is as `before`.
[[maybe_unused]] std::pair<std::size_t, std::size_t> changed(const std::vector<char>& now,
                                                             const std::vector<char>& before) {
  std::size_t begin = 0;
  std::size_t end = now.size();
  if (before.size() != end) return {begin, end};
  const auto same = [&](std::size_t at) { return std::memcmp(&now[at], &before[at], kWord) == 0; };
  while (begin < end && same(begin)) begin += kWord;
  while (begin < end && same(end - kWord)) end -= kWord;
  return {begin, end};
}

}  // namespace

void Executor::check_chunk_count(std::int64_t chunks) {
  if (chunks > std::numeric_limits<std::int32_t>::max()) {
    throw ValueError("the tensors have too many elements for one call");
  }
}

std::size_t Executor::lay_out(std::vector<char>& image) {
  // On CUDA the tables come first, so that one upload covers them. The CPU reads them in place.
  image.clear();
  for (auto section = sections_.begin(); section != sections_.end(); ++section) {
    if (!is_cuda() || section->source == nullptr) continue;
    const auto twin =
        std::ranges::find(sections_.begin(), section, section->source, &Section::source);
    section->offset = twin != section ? twin->offset : image.size();
    if (twin != section) continue;
    const auto* bytes = static_cast<const char*>(section->source);
    image.insert(image.end(), bytes, bytes + section->bytes);
    image.resize(round_up(image.size(), kWord));
  }
  std::size_t size = image.size();
  for (Section& section : sections_) {
    if (section.source != nullptr) continue;
    section.offset = size;
    size += round_up(section.bytes, kWord);
  }
  return size;
}

Executor::Block* Executor::fit_workspace(Block Workspace::Contents::* which,
                                         std::size_t bytes) const {
  if (context().workspace == nullptr) return nullptr;
  // A graph must bring its own tables and scratch, as it may be replayed at any time.
  std::optional<std::uint64_t> stream = 0;
  on_cuda([&](auto handle) { stream = cuda::identity_unless_capturing(handle); });
  if (!stream) return nullptr;
  Block& kept = context().workspace->contents().*which;
  if (kept.bytes < bytes || kept.device != device() || kept.stream != *stream) {
    kept.memory = context().allocate ? allocate(bytes) : allocate_lasting(bytes);
    kept.bytes = bytes;
    kept.device = device();
    kept.stream = *stream;
    kept.uploaded.clear();
  }
  return &kept;
}

char* Executor::allocate_large(std::size_t bytes) {
  if (context().workspace != nullptr && context().workspace->contents().dry_run)
    throw DryRunPassed{};
  const bool keeps = !context().allocate && large_memory_.empty();
  Block* kept = keeps ? fit_workspace(&Workspace::Contents::large, bytes) : nullptr;
  large_memory_.push_back(kept != nullptr ? kept->memory : allocate(bytes));
  return static_cast<char*>(large_memory_.back().get());
}

void Executor::commit() {
  if (context().workspace != nullptr && context().workspace->contents().dry_run)
    throw DryRunPassed{};
  thread_local std::vector<char> spare;
  std::vector<char> image = std::move(spare);
  const std::size_t size = lay_out(image);
  Block* kept = size > 0 ? fit_workspace(&Workspace::Contents::tables, size) : nullptr;
  if (size > 0) memory_ = kept != nullptr ? kept->memory : allocate(size);

  char* memory = static_cast<char*>(memory_.get());
  for (const Section& section : sections_) {
    const bool in_place = !is_cuda() && section.source != nullptr;
    const void* address = in_place ? section.source : memory + section.offset;
    std::memcpy(section.pointer, static_cast<const void*>(&address), sizeof address);
  }
  on_cuda([&](auto stream) {
    std::vector<char> before = kept != nullptr ? std::move(kept->uploaded) : std::vector<char>();
    const auto range = changed(image, before);
    cuda::upload(memory + range.first, image.data() + range.first, range.second - range.first,
                 stream);
    if (kept != nullptr) kept->uploaded = std::exchange(image, std::move(before));
  });
  spare = std::move(image);
}

}  // namespace detail
}  // namespace optimcore
