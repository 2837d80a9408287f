#include "base/cgroup.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <fstream>
#include <string>

namespace shoal::detail {
namespace {

// The longest suffix of `group` that exists under `mount`. A container may have its own cgroup
// mounted as the root, though /proc gives the host's whole path.
std::filesystem::path visible_part(const std::filesystem::path& mount, std::string group) {
  for (;;) {
    const std::size_t slash = group.find('/');
    if (slash == std::string::npos) return {};
    group.erase(0, slash + 1);
    if (!group.starts_with("..") && access((mount / group).c_str(), F_OK) == 0) return group;
  }
}

}  // namespace

std::vector<std::filesystem::path> cgroup_folders(std::string_view controller) {
  const std::string wanted = fmt::format(",{},", controller);
  std::vector<std::filesystem::path> folders;
  // Each line is "number:controllers:path", with no controllers in version 2.
  std::ifstream lines("/proc/self/cgroup");
  for (std::string number, controllers, path; std::getline(lines, number, ':') &&
                                              std::getline(lines, controllers, ':') &&
                                              std::getline(lines, path);) {
    if (!controllers.empty() && ("," + controllers + ",").find(wanted) == std::string::npos)
      continue;
    std::filesystem::path mount = "/sys/fs/cgroup";
    if (!controllers.empty()) mount /= controllers;
    for (auto group = visible_part(mount, path); !group.empty(); group = group.parent_path())
      folders.push_back(mount / group);
    folders.push_back(mount);
  }
  return folders;
}

}  // namespace shoal::detail
