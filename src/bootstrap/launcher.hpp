// What the launcher's environment says about this process.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "bootstrap/handshake.hpp"

namespace shoal::detail {

enum class Spread : std::uint8_t { one_host, several_hosts, unknown };

struct Launch {
  std::string_view launcher;
  int rank;
  std::optional<int> size;
  // What tells this job from others, and is the same on all its ranks. May be empty.
  std::string identity;
  Spread spread;
  // Whether the identity is unique only together with MASTER_ADDR.
  bool needs_address;
};

// Nothing if no launcher started this process. Throws on bad values, and if two launchers give
// different jobs and it cannot be told which is meant.
std::optional<Launch> find_launch();

// Rank 0's host, from MASTER_ADDR or Slurm. Empty if unknown.
std::string meeting_host();
std::optional<std::uint16_t> chosen_port();
// SHOAL_PORT, or the port after MASTER_PORT, since torchrun's own store holds that.
std::uint16_t meeting_port(std::optional<std::uint16_t> preferred = {});

bool is_spelt_as_loopback(std::string_view host);

// With SHOAL_TOKEN and SHOAL_PORT. `address` is as in `Credentials`.
Credentials credentials_from_environment(const std::string& identity, std::string address);

}  // namespace shoal::detail
