#include "bootstrap/master_address.hpp"

#include <algorithm>
#include <cctype>
#include <memory>

#include "base/fail.hpp"
#include "base/log.hpp"
#include "bootstrap/interfaces.hpp"
#include "bootstrap/root_info.hpp"

namespace shoal::detail {
namespace {

// If the master address is loopback, the launcher's several "hosts" are most likely one machine.
// But it may be that only rank 0's host spells it so, and the others need an external listener.
// Rank 0 opens that after this delay.
constexpr std::chrono::seconds loopback_only_time{5};

// Drops duplicates. The wildcard address becomes loopback, which is what connecting to it reaches.
std::vector<Endpoint> resolve_master(const std::string& host, std::uint16_t port) {
  std::vector<Endpoint> found;
  for (Endpoint each : Endpoint::resolve(host, port)) {
    if (each.is_any() || each.host() == "0.0.0.0") each = Endpoint::loopback().with_port(port);
    if (std::ranges::count(found, each) == 0) found.push_back(each);
  }
  return found;
}

std::vector<Endpoint> find_master(const Settings& settings, const std::string& host,
                                  std::uint16_t port) {
  std::vector<Endpoint> addresses = resolve_master(host, port);
  const bool is_own_name = !addresses.empty() && !is_spelt_as_loopback(host) &&
                           std::ranges::all_of(addresses, &Endpoint::is_loopback);
  // A host's own name may resolve to 127.0.1.1, while rank 0 listens at its external address.
  if (is_own_name) {
    for (const Endpoint& each : external_addresses(settings)) {
      if (addresses.size() < max_server_addresses) addresses.push_back(each.with_port(port));
    }
  }
  return addresses;
}

// Rank 0's TCP listeners. It listens at the master address if that is an external address of this
// host. Otherwise the name does not say where other hosts will arrive, because of NAT or because
// they resolve it differently. Then it guesses, and listens at every external address.
class MasterListeners {
 public:
  MasterListeners(const Settings& settings, std::string host, std::uint16_t port,
                  HostCount host_count)
      : settings_(settings), host_(std::move(host)), port_(port), host_count_(host_count) {}

  std::vector<Descriptor> open() {
    std::vector<Descriptor> listeners;
    if (!std::exchange(has_begun_, true)) open_named(listeners);
    if (Clock::now() >= guess_at_) {
      guess_at_ = Clock::time_point::max();
      open_guessed(listeners);
    }
    return listeners;
  }

 private:
  void open_named(std::vector<Descriptor>& listeners) {
    const bool loopback_only = external_addresses(settings_).empty();
    bool is_known = loopback_only;
    for (const Endpoint& each : resolve_master(host_, port_)) {
      if (!each.is_loopback() && (loopback_only || !is_local_address(each))) continue;
      is_known = is_known || (!each.is_loopback() && is_own_address(each));
      // A name may also resolve to ::1 where IPv6 is off.
      if (is_local_address(each)) add(listeners, each, host_count_ == HostCount::several);
    }
    if (is_known) return;
    guess_at_ = is_spelt_as_loopback(host_) ? deadline_after(loopback_only_time) : Clock::now();
  }

  void open_guessed(std::vector<Descriptor>& listeners) const {
    std::vector<Endpoint> addresses = external_addresses(settings_);
    addresses.resize(std::min(addresses.size(), max_guessed_addresses));
    const bool is_needed = host_count_ == HostCount::several && !is_spelt_as_loopback(host_);
    for (const Endpoint& each : addresses) {
      if (is_local_address(each)) add(listeners, each.with_port(port_), is_needed);
    }
  }

  static void add(std::vector<Descriptor>& listeners, const Endpoint& address, bool is_needed) {
    try {
      listeners.push_back(listen_at(address));
    } catch (const Error& error) {
      if (is_needed) fail(error.code(), "init: {}. SHOAL_PORT chooses another port.", error.what());
      warn(error.what(),
           ". Ranks of other hosts cannot join there. SHOAL_PORT chooses another port.");
    }
  }

  static constexpr std::size_t max_guessed_addresses = 64;

  const Settings& settings_;
  std::string host_;
  std::uint16_t port_;
  HostCount host_count_;
  bool has_begun_ = false;
  Clock::time_point guess_at_ = Clock::time_point::max();
};

}  // namespace

std::string canonical_address(const std::string& host) {
  if (host.empty()) return host;
  std::vector<Endpoint> addresses = resolve_master(host, 0);
  if (addresses.empty()) {
    std::string name = host.substr(0, 255);
    for (char& each : name) each = static_cast<char>(std::tolower(static_cast<std::uint8_t>(each)));
    return name;
  }
  // A resolver may list them in any order.
  const Endpoint least = *std::ranges::min_element(
      addresses, {}, [](const Endpoint& each) { return std::pair(!each.is_v4(), each.address); });
  return (least.is_loopback() && !least.is_v4() ? Endpoint::loopback() : least).host();
}

void serve_at_master_address(Bootstrap& bootstrap, const Settings& settings,
                             const std::string& host, std::uint16_t port, HostCount host_count) {
  bootstrap.may_serve = bootstrap.rank == 0;
  bootstrap.find_server = [&settings, host, port] { return find_master(settings, host, port); };
  bootstrap.server_may_be_local = true;
  if (!bootstrap.may_serve) return;
  bootstrap.open_listeners = [listeners = std::make_shared<MasterListeners>(
                                  settings, host, port, host_count)] { return listeners->open(); };
}

}  // namespace shoal::detail
