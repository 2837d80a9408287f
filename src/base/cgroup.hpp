// Finds the control groups (cgroup v1 or v2) whose limits apply to this process.
#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

namespace shoal::detail {

// The folders of this process's cgroup and of its visible ancestors, innermost first, in each
// hierarchy that may have the controller ("cpu", "memory").
std::vector<std::filesystem::path> cgroup_folders(std::string_view controller);

}  // namespace shoal::detail
