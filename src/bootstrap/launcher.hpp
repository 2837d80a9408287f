// What the launcher's environment says about this process.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace shoal::detail {

enum class Spread : std::uint8_t { one_host, several_hosts, unknown };

struct Launch {
  std::string_view launcher;
  int rank;
  std::optional<int> size;
  // What tells this job from others in the host. Empty if the launcher gives nothing.
  std::string identity;
  Spread spread;
};

// Nothing if no launcher started this process. Throws on bad values.
std::optional<Launch> find_launch();

// Rank 0's host, from MASTER_ADDR or Slurm. Empty if unknown.
std::string meeting_host();
std::optional<std::uint16_t> chosen_port();
// SHOAL_PORT, or the port after MASTER_PORT, since torchrun's own store holds that.
std::uint16_t meeting_port(std::optional<std::uint16_t> preferred = {});

// `identity` with SHOAL_TOKEN and SHOAL_PORT. Empty if there is none of the three.
std::string token_from_environment(const std::string& identity);

}  // namespace shoal::detail
