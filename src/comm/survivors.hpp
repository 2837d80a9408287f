// Decides which members of a communicator go on when it shrinks.
#pragma once

#include <vector>

#include "comm/membership.hpp"

namespace shoal::detail {

// The members that have neither died nor left, as ranks of the job. Waits for other hosts to
// answer.
std::vector<int> survivors_of(const Membership& group);

}  // namespace shoal::detail
