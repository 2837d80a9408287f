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
constexpr std::size_t most_waiting = 64;

struct Doors {
  std::mutex mutex;
  std::deque<std::pair<std::string, Descriptor>> waiting;
};

// Never destroyed: a job may start while the process exits.
Doors& doors() {
  static Doors& all = *new Doors;
  return all;
}

}  // namespace

RootInfo make_token_with_door(const Settings& settings) {
  std::vector<Endpoint> addresses = outside_addresses(settings);
  if (addresses.empty() || settings.transport == Transport::shm) return make_token();
  const std::uint16_t port = chosen_port().value_or(0);
  Descriptor door;
  try {
    door = listen_at(Endpoint().with_port(port));
  } catch (const Error&) {
    // Another root info may hold it. The port travels in the token, so any will do.
    door = listen_at(Endpoint());
  }
  for (Endpoint& each : addresses) each.port = Endpoint::local_end(door).port;
  const RootInfo info = make_token(addresses);
  const std::lock_guard lock(doors().mutex);
  doors().waiting.emplace_back(read_token(info, "the token"), std::move(door));
  if (doors().waiting.size() > most_waiting) doors().waiting.pop_front();
  return info;
}

Descriptor take_door(const std::string& secret) {
  const std::lock_guard lock(doors().mutex);
  auto& waiting = doors().waiting;
  const auto found = std::find_if(waiting.begin(), waiting.end(),
                                  [&](const auto& each) { return each.first == secret; });
  if (found == waiting.end()) return {};
  Descriptor door = std::move(found->second);
  waiting.erase(found);
  return door;
}

}  // namespace shoal::detail
