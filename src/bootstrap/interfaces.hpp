// Which of this host's addresses a job uses.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/endpoint.hpp"
#include "settings/settings.hpp"

namespace shoal::detail {

struct Interface {
  std::string name;
  Endpoint address;
  double bytes_per_second = 0;  // 0 if SHOAL_BANDWIDTH does not say.
};

// Throws if SHOAL_SOCKET_IFNAME or SHOAL_BANDWIDTH names no interface of this host.
void check_interfaces(const Settings& settings);

// One for each network, in the order of SHOAL_SOCKET_IFNAME. Without that, the one with `proven`,
// an address at which other hosts are known to reach us.
std::vector<Interface> choose_interfaces(const Settings& settings, const Endpoint& proven);

// Addresses for other hosts to try, when none is proven yet.
std::vector<Endpoint> outside_addresses(const Settings& settings);
// Whether an interface has the address.
bool is_own_address(const Endpoint& endpoint);
// The same, or any loopback address.
bool is_in_this_host(const Endpoint& endpoint);
// This host's outside address on the way to `host`. Nothing if the name is unknown, or only means
// loopback.
std::optional<Endpoint> address_towards(const std::string& host);

}  // namespace shoal::detail
