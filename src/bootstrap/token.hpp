// A job's random token, as it travels in root info, a store or an all-gather.
#pragma once

#include <string>
#include <vector>

#include "base/endpoint.hpp"
#include "shoal/init.hpp"

namespace shoal::detail {

// `door` are the addresses at which other hosts may try to join.
RootInfo make_token(const std::vector<Endpoint>& door = {});
// The secret. Throws unless it came from `make_token`. `source` says where we got it.
std::string read_token(const RootInfo& info, std::string_view source);
// Of a valid token: where to join, or nowhere if it was made in this host.
std::vector<Endpoint> door_of(const RootInfo& info);

// The same for the threads that can reach one abstract socket, or that share a kernel. 0 if
// unknown.
std::uint64_t this_host();
std::uint64_t this_kernel();

}  // namespace shoal::detail
