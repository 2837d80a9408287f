// Root info cannot know where its ranks will be, so it comes with a TCP listener. That waits in the
// process which made it, until a rank of that process takes it to the meeting.
#pragma once

#include <string>

#include "base/descriptor.hpp"
#include "base/settings.hpp"
#include "shoal/init.hpp"

namespace shoal::detail {

RootInfo make_token_with_door(const Settings& settings);
// None if this process did not make the token, or a rank has taken the door already.
Descriptor take_door(const std::string& secret);

}  // namespace shoal::detail
