// The contents of a `RootInfo`: a job's token (its random secret), the host that made it, and the
// TCP addresses at which other hosts may join. Starts by a store or an all-gather also use it.
#pragma once

#include <string>
#include <vector>

#include "base/endpoint.hpp"
#include "shoal/init.hpp"

namespace shoal::detail {

inline constexpr std::size_t max_server_addresses = 24;

// Has a fresh token and no address, so only ranks of this host can join.
RootInfo new_root_info();
// Likewise, but tells other hosts that its maker will listen if they ask.
RootInfo new_root_info_listening_on_request();
RootInfo with_addresses(const RootInfo& info, const std::vector<Endpoint>& addresses);

// Throws if `info` is damaged or cannot be joined from here. The error names it as `source`.
std::string token_of(const RootInfo& info, std::string_view source);
// Where to join, or no address if `info` was made in this host. `info` must be valid.
std::vector<Endpoint> remote_addresses_of(const RootInfo& info);
// Whether `info` was made in another host, which listens only once it is asked to.
bool must_request_listening(const RootInfo& info);
// Whether all were made in the same host. Every host computes the same answer.
bool are_from_one_host(const std::vector<RootInfo>& infos);

}  // namespace shoal::detail
