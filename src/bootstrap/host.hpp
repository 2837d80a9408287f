#pragma once

#include <string>
#include <vector>

#include "bootstrap/meeting.hpp"
#include "bootstrap/socket.hpp"

namespace shoal::detail {

// The part of the rank that listens. If it throws, the others that have come throw the same.
std::vector<Descriptor> host(const Meeting& meeting, const std::string& token, Socket listener,
                             Clock::time_point deadline);

}  // namespace shoal::detail
