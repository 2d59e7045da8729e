// What Linux says about this process that decides how it may use threads.
#pragma once

#include <filesystem>
#include <optional>

namespace optimcore::detail::cpu {

/// The CPUs' worth of time that its control groups allow it, rounded up, if they set a limit.
/// /proc and /sys are looked for under `root`.
std::optional<int> cpu_quota(const std::filesystem::path& root = "/");

/// Whether it came from `fork` and has run no other program since.
bool is_forked_child();

}  // namespace optimcore::detail::cpu
