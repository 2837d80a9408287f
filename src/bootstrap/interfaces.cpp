#include "bootstrap/interfaces.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <sys/stat.h>

#include <algorithm>
#include <fstream>
#include <set>

#include "base/fail.hpp"
#include "base/hash.hpp"
#include "base/text.hpp"

namespace shoal::detail {
namespace {

// One entry for each address, except link-local ones, which mean nothing to another host.
std::vector<HostInterface> all_addresses() {
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) return {};
  std::vector<HostInterface> found;
  for (const ifaddrs* each = list; each != nullptr; each = each->ifa_next) {
    const auto address = Endpoint::of(each->ifa_addr);
    if (address && (each->ifa_flags & IFF_UP) != 0 && !address->is_link_local()) {
      found.push_back({each->ifa_name, *address});
    }
  }
  freeifaddrs(list);
  return found;
}

[[noreturn]] void fail_no_interface(const std::string& setting,
                                    const std::vector<HostInterface>& all) {
  std::set<std::string> names;
  for (const HostInterface& each : all) names.insert(each.name);
  fail(ErrorCode::invalid_argument, "{} matches no interface. Those with an address are: {}.",
       setting, names.empty() ? "none" : fmt::format("{}", fmt::join(names, ", ")));
}

// `setting` has NCCL's syntax: a list of name prefixes or addresses. After "=" the names are exact,
// and after "^" they are excluded. The result is in the list's order. An empty setting allows all.
std::vector<HostInterface> matching_addresses(const std::string& setting,
                                              const std::vector<HostInterface>& all) {
  if (setting.empty()) return all;
  std::string_view text = setting;
  const auto skip = [&](char prefix) {
    const bool present = text.starts_with(prefix);
    if (present) text.remove_prefix(1);
    return present;
  };
  const bool excludes = skip('^');
  const bool exact = skip('=');
  const std::vector<std::string> patterns = split_list(text);
  const auto first_match = [&](const HostInterface& interface) {
    return std::ranges::find_if(patterns, [&](const std::string& pattern) {
      if (interface.address.host() == pattern) return true;
      return exact ? interface.name == pattern : interface.name.starts_with(pattern);
    });
  };
  std::vector<HostInterface> found = all;
  std::erase_if(found, [&](const HostInterface& each) {
    return (first_match(each) != patterns.end()) == excludes;
  });
  if (found.empty()) fail_no_interface(fmt::format("SHOAL_SOCKET_IFNAME={}", setting), all);
  std::ranges::stable_sort(found, {}, [&](const HostInterface& each) {
    return std::tuple(first_match(each), each.address.is_loopback(), each.name);
  });
  return found;
}

// Keeps the first address of each interface, unless a later one is `reachable` or of its family.
std::vector<HostInterface> one_per_interface(const std::vector<HostInterface>& addresses,
                                             const Endpoint& reachable) {
  const auto likeness = [&](const HostInterface& each) {
    return std::pair(each.address == reachable, each.address.is_v4() == reachable.is_v4());
  };
  std::vector<HostInterface> chosen;
  for (const HostInterface& each : addresses) {
    if (chosen.empty() || chosen.back().name != each.name) chosen.push_back(each);
    if (likeness(each) > likeness(chosen.back())) chosen.back() = each;
  }
  return chosen;
}

}  // namespace

std::uint64_t kernel_id() {
  std::string boot;
  return std::ifstream("/proc/sys/kernel/random/boot_id") >> boot ? Hash().add(boot).value() : 0;
}

std::uint64_t host_id() {
  const std::uint64_t kernel = kernel_id();
  struct stat network {};
  if (kernel == 0 || stat("/proc/thread-self/ns/net", &network) != 0) return 0;
  return Hash().add(kernel).add(network.st_ino).value();
}

void check_interfaces(const Settings& settings) {
  if (settings.interfaces.empty() && settings.rates.empty()) return;
  const std::vector<HostInterface> all = all_addresses();
  matching_addresses(settings.interfaces, all);  // Throws if none matches.
  for (const Rate& rate : settings.rates) {
    if (std::ranges::count(all, rate.interface, &HostInterface::name) == 0)
      fail_no_interface(fmt::format("\"{}\" in SHOAL_BANDWIDTH", rate.interface), all);
  }
}

std::vector<HostInterface> choose_interfaces(const Settings& settings, const Endpoint& reachable) {
  std::vector<HostInterface> chosen = matching_addresses(settings.interfaces, all_addresses());
  if (!settings.interfaces.empty()) chosen = one_per_interface(chosen, reachable);
  // An interface that is merely not excluded may lead nowhere, so only one is used.
  if (settings.interfaces.empty() || settings.interfaces.starts_with('^')) {
    const auto found = std::ranges::find(chosen, reachable, &HostInterface::address);
    chosen = {found != chosen.end()         ? *found
              : settings.interfaces.empty() ? HostInterface{"?", reachable}
                                            : chosen.front()};
  }
  for (HostInterface& each : chosen) {
    for (const Rate& rate : settings.rates) {
      if (rate.interface == each.name) each.bytes_per_second = rate.bytes_per_second;
    }
  }
  return chosen;
}

std::vector<Endpoint> external_addresses(const Settings& settings) {
  std::vector<Endpoint> addresses;
  for (const HostInterface& each : matching_addresses(settings.interfaces, all_addresses())) {
    const bool is_new = std::ranges::count(addresses, each.address) == 0;
    if (is_new && !each.address.is_loopback()) addresses.push_back(each.address);
  }
  return addresses;
}

bool is_own_address(const Endpoint& endpoint) {
  return std::ranges::any_of(all_addresses(), [&](const HostInterface& each) {
    return each.address.address == endpoint.address;
  });
}

bool is_in_this_host(const Endpoint& endpoint) {
  return endpoint.is_loopback() || is_own_address(endpoint);
}

std::optional<Endpoint> address_towards(const std::string& host) {
  if (host.empty()) return std::nullopt;
  for (const Endpoint& each : Endpoint::resolve(host, 0)) {
    const auto own = each.is_loopback() ? std::nullopt : source_address_for(each);
    if (own && !own->is_loopback()) return own;
  }
  return std::nullopt;
}

}  // namespace shoal::detail
