// What the launcher's environment says about this process.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace shoal::detail {

struct Launch {
  std::string_view launcher;
  int rank;
  std::optional<int> size;
  // What tells this job from others in the host. Empty if the launcher gives nothing.
  std::string identity;
};

// Nothing if no launcher started this process. Throws on bad values, and for several hosts.
std::optional<Launch> find_launch();

// `identity` with SHOAL_TOKEN and SHOAL_PORT. Empty if there is none of the three.
std::string token_from_environment(const std::string& identity);

}  // namespace shoal::detail
