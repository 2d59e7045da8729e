#include "backend/cpu/process.h"

#include <algorithm>
#include <cmath>
#include <fstream>
#include <sstream>
#include <string>

namespace optimcore::detail::cpu {
namespace {

namespace fs = std::filesystem;

/// In CPUs. No limit is written as "max" in version 2 of control groups, and as -1 in version 1.
double quota_of(const fs::path& group) {
  double time = 0, period = 0;
  if (!(std::ifstream(group / "cpu.max") >> time >> period)) {
    std::ifstream(group / "cpu.cfs_quota_us") >> time;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  return time > 0 && period > 0 ? time / period : INFINITY;
}

}  // namespace

std::optional<int> cpu_quota(const fs::path& root) {
  double least = INFINITY;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(groups, id, ':') &&
                                          std::getline(groups, controllers, ':') &&
                                          std::getline(groups, path);) {
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos)
      continue;
    // Every ancestor's limit holds too, and a container sees its own group as the top one.
    fs::path group = root / "sys/fs/cgroup" / controllers;
    least = std::min(least, quota_of(group));
    for (const fs::path& name : fs::path(path).relative_path())
      least = std::min(least, quota_of(group /= name));
  }
  return least < 1e6 ? std::optional(static_cast<int>(std::ceil(least))) : std::nullopt;
}

bool is_forked_child() {
  constexpr unsigned kForkedWithoutExec = 0x40;  // The kernel's PF_FORKNOEXEC.
  std::string line, skipped;
  std::getline(std::ifstream("/proc/self/stat"), line);
  // The flags are the seventh field after the program's name, which may hold spaces.
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  for (int k = 0; k < 6; ++k) fields >> skipped;
  unsigned flags = 0;
  fields >> flags;
  return (flags & kForkedWithoutExec) != 0;
}

}  // namespace optimcore::detail::cpu
