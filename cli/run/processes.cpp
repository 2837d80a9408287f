#include "run/processes.hpp"

#include <dirent.h>

#include <array>
#include <cstdlib>
#include <fstream>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "errors.hpp"

namespace shoal::cli {
namespace {

struct ProcessStat {
  pid_t parent = 0;
  unsigned flags = 0;
};

bool proc_is_ours() {
  std::array<char, 32> self{};
  return readlink("/proc/self", self.data(), self.size() - 1) > 0 &&
         std::atoi(self.data()) == getpid();
}

std::optional<ProcessStat> stat_of(pid_t pid) {
  const Descriptor file(open(fmt::format("/proc/{}/stat", pid).c_str(), O_RDONLY | O_CLOEXEC));
  std::array<char, 512> text{};
  if (!file || read(file.get(), text.data(), text.size() - 1) <= 0) return std::nullopt;
  // The name, in brackets, may hold any character.
  const char* rest = std::strrchr(text.data(), ')');
  ProcessStat stat;
  if (rest == nullptr ||
      std::sscanf(rest, ") %*c %d %*d %*d %*d %*d %u", &stat.parent, &stat.flags) != 2) {
    return std::nullopt;
  }
  return stat;
}

}  // namespace

Pipe Pipe::make() {
  std::array<int, 2> ends{};
  checked(pipe2(ends.data(), O_CLOEXEC), "make a pipe");
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}
std::vector<pid_t> descendants() {
  const std::unique_ptr<DIR, int (*)(DIR*)> folder(opendir("/proc"), closedir);
  if (!folder || !proc_is_ours()) return {};
  std::map<pid_t, std::vector<pid_t>> children;
  while (const dirent* entry = readdir(folder.get())) {
    const pid_t pid = std::atoi(entry->d_name);
    if (pid <= 0) continue;
    if (const auto stat = stat_of(pid)) children[stat->parent].push_back(pid);
  }
  std::vector<pid_t> found = std::exchange(children[getpid()], {});
  for (std::size_t next = 0; next < found.size(); ++next) {
    const std::vector<pid_t> more = std::exchange(children[found[next]], {});
    found.insert(found.end(), more.begin(), more.end());
  }
  return found;
}

bool ignores(pid_t pid, int signal) {
  if (!proc_is_ours()) return false;
  std::ifstream status(fmt::format("/proc/{}/status", pid));
  for (std::string line; std::getline(status, line);) {
    constexpr std::string_view field = "SigIgn:";
    if (line.starts_with(field))
      return (std::strtoull(&line[field.size()], nullptr, 16) >> (signal - 1) & 1) != 0;
  }
  return false;
}

bool is_ending(pid_t pid) {
  constexpr unsigned exiting = 0x4;      // PF_EXITING
  constexpr unsigned signalled = 0x400;  // PF_SIGNALED
  const auto stat = proc_is_ours() ? stat_of(pid) : std::nullopt;
  return stat && (stat->flags & (exiting | signalled)) != 0;
}

}  // namespace shoal::cli
