// Reads this process's rank and job from a launcher's environment: torchrun, MPI, Slurm and others.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "bootstrap/handshake.hpp"

namespace shoal::detail {

enum class HostCount : std::uint8_t { one, several, unknown };

struct LaunchInfo {
  std::string_view launcher;
  int rank;
  std::optional<int> size;
  // Distinguishes this job from others, and is the same on all its ranks. May be empty.
  std::string identity;
  HostCount host_count;
  // Whether the identity is unique only together with MASTER_ADDR.
  bool needs_address;
};

// Nothing if no launcher started this process. Throws on bad values, and if two launchers describe
// different jobs and it is unclear which is meant.
std::optional<LaunchInfo> find_launch();

// Rank 0's host, from MASTER_ADDR or Slurm. Empty if unknown.
std::string master_host();
// SHOAL_PORT, if it is set. Throws if it is invalid.
std::optional<std::uint16_t> configured_port();
// SHOAL_PORT, else `preferred`, else the port after MASTER_PORT, which torchrun's own store holds.
std::uint16_t master_port(std::optional<std::uint16_t> preferred = {});

bool is_spelt_as_loopback(std::string_view host);

// Reads SHOAL_TOKEN, and adds SHOAL_PORT to the identity. `address` is `Credentials::address`.
Credentials credentials_from_environment(const std::string& identity, std::string address);

}  // namespace shoal::detail
