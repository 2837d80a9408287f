#pragma once

#include <vector>

#include "comm/membership.hpp"

namespace shoal::detail {

// The ranks in ascending order, or an error if they make no group with `own_rank` in it.
std::vector<int> checked_members(const std::vector<int>& ranks, int own_rank, int parent_size);

// As `Communicator::subgroup`, but also from a parent that has failed.
Communicator derive(Membership& parent, const std::vector<int>& ranks, const Options& options);

}  // namespace shoal::detail
