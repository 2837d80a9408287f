// Reserves TCP ports for the bootstrap server. The maker of root info cannot know whether the job
// will span hosts, so it binds ports and writes them into the root info. Nothing listens on them
// until a rank of the same process joins the job.
#pragma once

#include <string>
#include <vector>

#include "base/endpoint.hpp"
#include "settings/settings.hpp"
#include "shoal/init.hpp"
#include "support/descriptor.hpp"

namespace shoal::detail {

// Returns sockets that are bound, but may not listen yet. `hints` are host names: if one is routed
// through an allowed address, the first such address is used alone. Otherwise each address that the
// settings allow gets a socket. Returns none if the job cannot span hosts.
std::vector<Descriptor> reserve_ports(const Settings& settings,
                                      const std::vector<std::string>& hints);
std::vector<Endpoint> addresses_of(const std::vector<Descriptor>& sockets);
// Returns the sockets on which listening succeeded.
std::vector<Descriptor> listen_on_reserved(std::vector<Descriptor> sockets);

// The process keeps the sockets until `take_reserved_ports` is called with the root info's token.
RootInfo make_root_info_with_ports(const Settings& settings);
// None if this process did not make the root info, or if a rank has taken them already.
std::vector<Descriptor> take_reserved_ports(const std::string& token);

}  // namespace shoal::detail
