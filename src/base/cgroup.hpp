// Finds the control groups whose limits apply to this process, in version 1 or 2.
#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

namespace shoal::detail {

// The folders of this process's group and of its visible ancestors, innermost first, in each
// hierarchy that may have the controller ("cpu", "memory").
std::vector<std::filesystem::path> cgroup_folders(std::string_view controller);

}  // namespace shoal::detail
