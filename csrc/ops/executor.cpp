#include "ops/executor.h"

#include <cstring>

#include "optimcore/errors.h"

namespace optimcore::detail {

void Executor::check_chunk_count(std::int64_t chunks) {
  if (chunks > std::numeric_limits<std::int32_t>::max()) {
    throw ValueError("the tensors have too many elements for one call");
  }
}

void Executor::commit() {
  constexpr std::size_t kAlignment = 16;
  // On CUDA the tables come first, so that one upload covers them. The CPU reads them in place.
  std::vector<char> image;
  for (auto section = sections_.begin(); section != sections_.end(); ++section) {
    if (!is_cuda() || section->source == nullptr) continue;
    const auto twin =
        std::ranges::find(sections_.begin(), section, section->source, &Section::source);
    section->offset = twin != section ? twin->offset : image.size();
    if (twin != section) continue;
    const auto* bytes = static_cast<const char*>(section->source);
    image.insert(image.end(), bytes, bytes + section->bytes);
    image.resize(round_up(image.size(), kAlignment));
  }
  std::size_t size = image.size();
  for (Section& section : sections_) {
    if (section.source != nullptr) continue;
    section.offset = size;
    size += round_up(section.bytes, kAlignment);
  }

  if (size > 0) memory_ = allocate(size);
  for (const Section& section : sections_) {
    const bool in_place = !is_cuda() && section.source != nullptr;
    const void* address =
        in_place ? section.source : static_cast<char*>(memory_.get()) + section.offset;
    std::memcpy(section.pointer, static_cast<const void*>(&address), sizeof address);
  }
  if constexpr (cuda::kBuilt) {
    if (is_cuda()) cuda::upload(memory_.get(), image.data(), image.size(), stream());
  }
}

}  // namespace optimcore::detail
