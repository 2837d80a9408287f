#include "bootstrap/interfaces.hpp"

#include <ifaddrs.h>
#include <net/if.h>

#include <algorithm>
#include <set>

#include "base/fail.hpp"
#include "base/text.hpp"

namespace shoal::detail {
namespace {

// An entry for each address. Link-local ones mean nothing to another host.
std::vector<Interface> all_addresses() {
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) return {};
  std::vector<Interface> found;
  for (const ifaddrs* each = list; each != nullptr; each = each->ifa_next) {
    const auto address = Endpoint::of(each->ifa_addr);
    if (address && (each->ifa_flags & IFF_UP) != 0 && !address->is_link_local()) {
      found.push_back({each->ifa_name, *address});
    }
  }
  freeifaddrs(list);
  return found;
}

[[noreturn]] void refuse(const std::string& setting, const std::vector<Interface>& all) {
  std::set<std::string> names;
  for (const Interface& each : all) names.insert(each.name);
  std::string list;
  for (const std::string& name : names) list += fmt::format("{}{}", list.empty() ? "" : ", ", name);
  fail(ErrorCode::invalid_argument, "{} matches no interface. Those with an address are: {}.",
       setting, list.empty() ? "none" : list);
}

// A list of prefixes or addresses. After "=" names are whole, and after "^" they are left out.
std::vector<Interface> matching(const std::string& setting, const std::vector<Interface>& all) {
  std::string_view text = setting;
  const auto skip = [&](char mark) {
    const bool present = text.starts_with(mark);
    if (present) text.remove_prefix(1);
    return present;
  };
  const bool excludes = skip('^');
  const bool exact = skip('=');
  const std::vector<std::string> patterns = split_list(text);
  const auto place_of = [&](const Interface& interface) {
    return std::find_if(patterns.begin(), patterns.end(), [&](const std::string& pattern) {
      if (interface.address.host() == pattern) return true;
      return exact ? interface.name == pattern : interface.name.starts_with(pattern);
    });
  };
  std::vector<Interface> found = all;
  std::erase_if(
      found, [&](const Interface& each) { return (place_of(each) != patterns.end()) == excludes; });
  if (found.empty()) refuse(fmt::format("SHOAL_SOCKET_IFNAME={}", setting), all);
  std::stable_sort(found.begin(), found.end(), [&](const Interface& a, const Interface& b) {
    return std::tuple(place_of(a), a.address.is_loopback(), a.name) <
           std::tuple(place_of(b), b.address.is_loopback(), b.name);
  });
  return found;
}

// The first address of each interface, unless a later one is more like `proven`.
std::vector<Interface> one_each(const std::vector<Interface>& addresses, const Endpoint& proven) {
  const auto likeness = [&](const Interface& each) {
    return std::pair(each.address == proven, each.address.is_v4() == proven.is_v4());
  };
  std::vector<Interface> chosen;
  for (const Interface& each : addresses) {
    if (chosen.empty() || chosen.back().name != each.name) chosen.push_back(each);
    if (likeness(each) > likeness(chosen.back())) chosen.back() = each;
  }
  return chosen;
}

}  // namespace

void check_interfaces(const Settings& settings) {
  if (settings.interfaces.empty() && settings.rates.empty()) return;
  const std::vector<Interface> all = all_addresses();
  if (!settings.interfaces.empty()) matching(settings.interfaces, all);
  for (const Rate& rate : settings.rates) {
    const auto is_it = [&](const Interface& each) { return each.name == rate.interface; };
    if (std::none_of(all.begin(), all.end(), is_it))
      refuse(fmt::format("\"{}\" in SHOAL_BANDWIDTH", rate.interface), all);
  }
}

std::vector<Interface> choose_interfaces(const Settings& settings, const Endpoint& proven) {
  const std::vector<Interface> all = all_addresses();
  const auto has_proven = [&](const Interface& each) { return each.address == proven; };
  std::vector<Interface> chosen =
      settings.interfaces.empty() ? all : one_each(matching(settings.interfaces, all), proven);
  // What a list of exclusions leaves was not named, so it may lead nowhere.
  if (settings.interfaces.empty() || settings.interfaces.starts_with('^')) {
    const auto found = std::find_if(chosen.begin(), chosen.end(), has_proven);
    chosen = {found != chosen.end()         ? *found
              : settings.interfaces.empty() ? Interface{"?", proven}
                                            : chosen.front()};
  }
  for (Interface& each : chosen) {
    for (const Rate& rate : settings.rates) {
      if (rate.interface == each.name) each.bytes_per_second = rate.bytes_per_second;
    }
  }
  return chosen;
}

std::vector<Endpoint> outside_addresses(const Settings& settings) {
  const std::vector<Interface> all = all_addresses();
  std::vector<Endpoint> addresses;
  for (const Interface& each :
       settings.interfaces.empty() ? all : matching(settings.interfaces, all)) {
    const bool is_new =
        std::find(addresses.begin(), addresses.end(), each.address) == addresses.end();
    if (is_new && !each.address.is_loopback()) addresses.push_back(each.address);
  }
  return addresses;
}

bool is_own_address(const Endpoint& endpoint) {
  const std::vector<Interface> all = all_addresses();
  return std::any_of(all.begin(), all.end(), [&](const Interface& each) {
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
