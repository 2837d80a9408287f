// This host's identity and network interfaces, and which of their addresses a job uses.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/endpoint.hpp"
#include "settings/settings.hpp"

namespace shoal::detail {

struct HostInterface {
  std::string name;
  Endpoint address;
  double bytes_per_second = 0;  // 0 if SHOAL_BANDWIDTH does not say.
};

// Equal for processes under the same running kernel. 0 if unknown.
std::uint64_t kernel_id();
// Equal for threads that also share a network namespace, and so its Unix sockets. 0 if unknown.
std::uint64_t host_id();

// Throws if SHOAL_SOCKET_IFNAME or SHOAL_BANDWIDTH names no interface of this host.
void check_interfaces(const Settings& settings);

// One interface for each network, in the order of SHOAL_SOCKET_IFNAME. If that is unset, the one
// that has `reachable`, an address at which other hosts are known to reach this one.
std::vector<HostInterface> choose_interfaces(const Settings& settings, const Endpoint& reachable);

// The allowed non-loopback addresses, for other hosts to try while none is known to be reachable.
std::vector<Endpoint> external_addresses(const Settings& settings);
// Whether one of this host's interfaces has the address.
bool is_own_address(const Endpoint& endpoint);
// Like `is_own_address`, but also true for any loopback address.
bool is_in_this_host(const Endpoint& endpoint);
// The local address from which `host` is routed. Nothing if the name is unknown or means loopback.
std::optional<Endpoint> address_towards(const std::string& host);

}  // namespace shoal::detail
