// Real memory limits for a test's processes.
#pragma once

#include <sys/stat.h>
#include <unistd.h>

#include <sstream>
#include <string>

#include "support/ranks.hpp"

namespace shoal::test {

// Runs `body` in a process whose control group has no limit, but lies within one that has. Both are
// made inside this process's own group, whose limits go on applying.
inline void under_memory_limit(std::size_t bytes, const std::function<void()>& body) {
  std::string outer;
  std::istringstream lines(read_file("/proc/self/cgroup"));
  for (std::string line; std::getline(lines, line);) {
    if (const std::size_t at = line.find(":memory:"); at != std::string::npos)
      outer = "/sys/fs/cgroup/memory" + line.substr(at + 8);
    if (outer.empty() && line.starts_with("0::")) outer = "/sys/fs/cgroup" + line.substr(3);
  }
  outer += "/shoal-test-" + std::to_string(getpid());
  if (!outer.starts_with("/sys/") || mkdir(outer.c_str(), 0755) != 0)
    GTEST_SKIP() << "this process may not make a control group";
  const std::string inner = outer + "/inner";
  mkdir(inner.c_str(), 0755);
  isolated([&] {
    const auto set = [](const std::string& file, std::size_t value) {
      return access(file.c_str(), F_OK) == 0 && write_file(file, std::to_string(value));
    };
    const bool is_limited =
        set(outer + "/memory.limit_in_bytes", bytes) || set(outer + "/memory.max", bytes);
    const bool cannot_swap = set(outer + "/memory.memsw.limit_in_bytes", bytes) ||
                             set(outer + "/memory.swap.max", 0) ||
                             proc_field("/proc/meminfo", "SwapTotal") == 0;
    if (!is_limited || !cannot_swap || !set(inner + "/cgroup.procs", getpid()))
      GTEST_SKIP() << "this process may not set a memory limit";
    body();
  });
  for (const std::string& group : {inner, outer})
    EXPECT_TRUE(eventually([&] { return rmdir(group.c_str()) == 0 || errno == ENOENT; }, 5s));
}

}  // namespace shoal::test
