#include "backend/cpu/process.h"

#include <doctest/doctest.h>
#include <unistd.h>

#include <fstream>
#include <map>
#include <string>

namespace {

namespace fs = std::filesystem;

/// For a process that is in `groups`, on a machine with these files under /sys/fs/cgroup.
int quota_with(const std::string& groups, const std::map<fs::path, std::string>& files) {
  const fs::path root = fs::temp_directory_path() / ("optimcore-" + std::to_string(getpid()));
  const auto write = [&](const fs::path& file, const std::string& text) {
    fs::create_directories((root / file).parent_path());
    std::ofstream(root / file) << text << '\n';
  };
  write("proc/self/cgroup", groups);
  for (const auto& [file, text] : files) write("sys/fs/cgroup" / file, text);
  const int quota = optimcore::detail::cpu::cpu_quota(root).value_or(0);
  fs::remove_all(root);
  return quota;
}

}  // namespace

TEST_CASE("a container's CPU limit is read from either version of control groups") {
  CHECK(quota_with("0::/", {{"cpu.max", "200000 100000"}}) == 2);
  CHECK(quota_with("0::/", {{"cpu.max", "50000 100000"}}) == 1);
  CHECK(quota_with("0::/", {{"cpu.max", "max 100000"}}) == 0);
  CHECK(quota_with("0::/a/b", {{"a/cpu.max", "250000 100000"}, {"a/b/cpu.max", "8 1"}}) == 3);
  const auto version1 = [](const char* time) {
    return quota_with(
        "5:cpuset:/\n4:cpu,cpuacct:/docker/1",
        {{"cpu,cpuacct/cpu.cfs_quota_us", time}, {"cpu,cpuacct/cpu.cfs_period_us", "100000"}});
  };
  CHECK(version1("200000") == 2);
  CHECK(version1("-1") == 0);
}
