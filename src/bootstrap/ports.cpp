#include "bootstrap/ports.hpp"

#include <algorithm>
#include <deque>
#include <mutex>

#include "bootstrap/interfaces.hpp"
#include "bootstrap/launcher.hpp"
#include "bootstrap/root_info.hpp"
#include "shoal/error.hpp"

namespace shoal::detail {
namespace {

// Beyond these limits the oldest reservation is dropped. A process that makes root info only for
// others would otherwise run out of descriptors.
constexpr std::size_t max_reservations = 64;
constexpr std::size_t max_reserved_sockets = 256;

struct ReservedPorts {
  std::size_t socket_count() const {
    std::size_t count = 0;
    for (const auto& [token, sockets] : by_token) count += sockets.size();
    return count;
  }

  std::mutex mutex;
  std::deque<std::pair<std::string, std::vector<Descriptor>>> by_token;
};

// Never destroyed: a job may start while the process exits.
ReservedPorts& reserved_ports() {
  static ReservedPorts& all = *new ReservedPorts;
  return all;
}

// Empty if the address is not usable, as a new IPv6 address is at first.
Descriptor reserve_at(const Endpoint& address, std::optional<std::uint16_t> port) {
  if (!port) return reserve_port(address);
  if (Descriptor reserved = reserve_port(address.with_port(*port))) return reserved;
  try {
    // Only a listener, with SO_REUSEADDR, can bind a port that has connections in TIME_WAIT.
    return listen_at(address.with_port(*port));
  } catch (const Error&) {
    // Another root info may hold the port. The root info carries its port, so any will do.
    return reserve_port(address);
  }
}

}  // namespace

std::vector<Descriptor> reserve_ports(const Settings& settings,
                                      const std::vector<std::string>& hints) {
  const std::optional<std::uint16_t> port = configured_port();
  if (settings.transport == Transport::shm) return {};
  std::vector<Endpoint> addresses = external_addresses(settings);
  for (const std::string& hint : hints) {
    if (addresses.size() < 2) break;
    const auto own = address_towards(hint);
    if (own && std::ranges::count(addresses, *own) != 0) addresses = {*own};
  }
  std::vector<Descriptor> sockets;
  for (const Endpoint& address : addresses) {
    if (sockets.size() == max_server_addresses) break;
    if (Descriptor socket = reserve_at(address, port)) sockets.push_back(std::move(socket));
  }
  return sockets;
}

std::vector<Endpoint> addresses_of(const std::vector<Descriptor>& sockets) {
  std::vector<Endpoint> addresses(sockets.size());
  std::ranges::transform(sockets, addresses.begin(), Endpoint::local_end);
  return addresses;
}

std::vector<Descriptor> listen_on_reserved(std::vector<Descriptor> sockets) {
  std::erase_if(sockets, [](const Descriptor& each) { return !start_listening(each); });
  return sockets;
}

RootInfo make_root_info_with_ports(const Settings& settings) {
  std::vector<Descriptor> sockets = reserve_ports(settings, {master_host()});
  const RootInfo info = with_addresses(new_root_info(), addresses_of(sockets));
  if (sockets.empty()) return info;
  const std::lock_guard lock(reserved_ports().mutex);
  auto& by_token = reserved_ports().by_token;
  by_token.emplace_back(token_of(info, "the token"), std::move(sockets));
  while (by_token.size() > max_reservations ||
         reserved_ports().socket_count() > max_reserved_sockets)
    by_token.pop_front();
  return info;
}

std::vector<Descriptor> take_reserved_ports(const std::string& token) {
  const std::lock_guard lock(reserved_ports().mutex);
  auto& by_token = reserved_ports().by_token;
  const auto found =
      std::ranges::find_if(by_token, [&](const auto& each) { return each.first == token; });
  if (found == by_token.end()) return {};
  std::vector<Descriptor> sockets = std::move(found->second);
  by_token.erase(found);
  return sockets;
}

}  // namespace shoal::detail
