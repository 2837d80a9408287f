#pragma once

#include <vector>

#include "base/hash.hpp"
#include "comm/comm_impl.hpp"

namespace shoal::detail {

// The ranks in ascending order, or an error if they make no group with `own_rank` in it.
std::vector<int> checked_members(const std::vector<int>& ranks, int own_rank, int parent_size);

// As `Communicator::subgroup`, but also from a parent that has failed. `kind` keeps the groups of
// different calls apart, since those may come in any order.
Communicator derive(CommImpl& parent, const std::vector<int>& ranks, const Options& options,
                    std::string_view kind = "subgroup");

Hash hash_of(const std::vector<int>& ranks);
// The group with this id, of which the parent's own rank must be a member.
std::shared_ptr<CommImpl> make_child(const CommImpl& parent, std::uint64_t id,
                                     std::vector<int> world_ranks, std::string name,
                                     const Settings& settings);

}  // namespace shoal::detail
