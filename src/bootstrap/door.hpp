// Root info cannot know where its ranks will be, so it comes with TCP ports. They are reserved in
// the process which made it, and nothing listens there until a rank of that process joins the job.
#pragma once

#include <string>
#include <vector>

#include "base/endpoint.hpp"
#include "settings/settings.hpp"
#include "shoal/init.hpp"
#include "support/descriptor.hpp"

namespace shoal::detail {

// Sockets that are bound but may not listen yet: one on the network of the first of `hints` that
// leads to one, or else one at each address that the settings allow. None if the job cannot span
// hosts.
std::vector<Descriptor> reserve_door(const Settings& settings,
                                     const std::vector<std::string>& hints);
std::vector<Endpoint> addresses_of(const std::vector<Descriptor>& door);
// Returns those that listen.
std::vector<Descriptor> open_reserved(std::vector<Descriptor> door);

RootInfo make_token_with_door(const Settings& settings);
// None if this process did not make the token, or a rank has taken the door already.
std::vector<Descriptor> take_door(const std::string& secret);

}  // namespace shoal::detail
