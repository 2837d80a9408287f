// A job's random token, as it travels in root info, a store or an all-gather.
#pragma once

#include <string>
#include <vector>

#include "base/endpoint.hpp"
#include "shoal/init.hpp"

namespace shoal::detail {

inline constexpr std::size_t max_door_addresses = 24;

// `door` are the addresses at which other hosts may try to join.
RootInfo make_token(const std::vector<Endpoint>& door = {});
// One whose maker opens a door only when asked, and then gives out `with_door` of it.
RootInfo make_token_with_door_on_request();
RootInfo with_door(const RootInfo& info, const std::vector<Endpoint>& door);
// The secret. Throws unless it came from `make_token`. `source` says where we got it.
std::string read_token(const RootInfo& info, std::string_view source);
// Of a valid token: where to join, or nowhere if it was made in this host.
std::vector<Endpoint> door_of(const RootInfo& info);
// Whether no token is from another host than the first. The answer is the same in every host.
bool are_from_one_host(const std::vector<RootInfo>& tokens);
// Whether it was made in another host, which waits to be asked for a door.
bool must_request_door(const RootInfo& info);

// The same for the threads that can reach one abstract socket, or that share a kernel. 0 if
// unknown.
std::uint64_t this_host();
std::uint64_t this_kernel();

}  // namespace shoal::detail
