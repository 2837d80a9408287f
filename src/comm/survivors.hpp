// Decides which members of a communicator go on when it shrinks.
#pragma once

#include <vector>

#include "comm/comm_impl.hpp"

namespace shoal::detail {

// The members that have neither died nor left, as ranks of the job. Waits for other hosts to
// answer.
std::vector<int> survivors_of(const CommImpl& group);

// A collective on `shrunk`, the survivors of `group`. It throws on all of them alike if the members
// that they cannot reach could be going on as well.
void check_quorum(const CommImpl& group, const Communicator& shrunk);

}  // namespace shoal::detail
