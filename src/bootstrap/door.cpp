#include "bootstrap/door.hpp"

#include <algorithm>
#include <deque>
#include <mutex>

#include "bootstrap/interfaces.hpp"
#include "bootstrap/launcher.hpp"
#include "bootstrap/token.hpp"
#include "shoal/error.hpp"

namespace shoal::detail {
namespace {

// A process that makes root info only for others would otherwise run out of descriptors.
constexpr std::size_t max_waiting = 64;
constexpr std::size_t max_waiting_sockets = 256;

struct Doors {
  std::size_t sockets() const {
    std::size_t count = 0;
    for (const auto& [secret, door] : waiting) count += door.size();
    return count;
  }

  std::mutex mutex;
  std::deque<std::pair<std::string, std::vector<Descriptor>>> waiting;
};

// Never destroyed: a job may start while the process exits.
Doors& doors() {
  static Doors& all = *new Doors;
  return all;
}

// None if the address is not usable, as an IPv6 address is at first.
Descriptor reserve_at(const Endpoint& address, std::optional<std::uint16_t> port) {
  if (port) {
    if (Descriptor reserved = reserve_port(address.with_port(*port))) return reserved;
    try {
      // Only a listener can have a port whose last connections the kernel still remembers.
      return listen_at(address.with_port(*port));
    } catch (const Error&) {
      // Another root info may hold it. The port travels in the token, so any will do.
      return reserve_port(address);
    }
  }
  return reserve_port(address);
}

}  // namespace

std::vector<Descriptor> reserve_door(const Settings& settings,
                                     const std::vector<std::string>& hints) {
  const std::optional<std::uint16_t> port = chosen_port();
  if (settings.transport == Transport::shm) return {};
  std::vector<Endpoint> addresses = outside_addresses(settings);
  for (const std::string& hint : hints) {
    if (addresses.size() < 2) break;
    const auto own = address_towards(hint);
    if (own && std::find(addresses.begin(), addresses.end(), *own) != addresses.end())
      addresses = {*own};
  }
  std::vector<Descriptor> door;
  for (const Endpoint& address : addresses) {
    if (door.size() == max_door_addresses) break;
    if (Descriptor socket = reserve_at(address, port)) door.push_back(std::move(socket));
  }
  return door;
}

std::vector<Endpoint> addresses_of(const std::vector<Descriptor>& door) {
  std::vector<Endpoint> addresses(door.size());
  std::transform(door.begin(), door.end(), addresses.begin(), Endpoint::local_end);
  return addresses;
}

std::vector<Descriptor> open_reserved(std::vector<Descriptor> door) {
  std::erase_if(door, [](const Descriptor& each) { return !start_listening(each); });
  return door;
}

RootInfo make_token_with_door(const Settings& settings) {
  std::vector<Descriptor> door = reserve_door(settings, {meeting_host()});
  const RootInfo info = make_token(addresses_of(door));
  if (door.empty()) return info;
  const std::lock_guard lock(doors().mutex);
  auto& waiting = doors().waiting;
  waiting.emplace_back(read_token(info, "the token"), std::move(door));
  while (waiting.size() > max_waiting || doors().sockets() > max_waiting_sockets)
    waiting.pop_front();
  return info;
}

std::vector<Descriptor> take_door(const std::string& secret) {
  const std::lock_guard lock(doors().mutex);
  auto& waiting = doors().waiting;
  const auto found = std::find_if(waiting.begin(), waiting.end(),
                                  [&](const auto& each) { return each.first == secret; });
  if (found == waiting.end()) return {};
  std::vector<Descriptor> door = std::move(found->second);
  waiting.erase(found);
  return door;
}

}  // namespace shoal::detail
