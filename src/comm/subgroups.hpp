// Derives communicators from others. That needs no bootstrap, connection, thread or message.
#pragma once

#include <vector>

#include "base/hash.hpp"
#include "comm/comm_impl.hpp"

namespace shoal::detail {

// Throws, in the name of `call`, unless `rank` is from 0 to `size - 1`.
void check_rank(std::string_view call, int rank, int size);
// Returns the ranks in ascending order. Throws unless they form a group that has `own_rank`.
std::vector<int> checked_members(const std::vector<int>& ranks, int own_rank, int parent_size);

// Like `Communicator::subgroup`, but the parent may have failed. `kind` names the public call, and
// keeps the ids of its groups apart from other calls', since ranks may interleave those
// differently.
Communicator derive(CommImpl& parent, const std::vector<int>& ranks, const Options& options,
                    std::string_view kind = "subgroup");

Hash hash_of(const std::vector<int>& ranks);
// Makes the group with this id. The calling rank must be among `world_ranks`.
std::shared_ptr<CommImpl> make_child(const CommImpl& parent, std::uint64_t id,
                                     std::vector<int> world_ranks, std::string name,
                                     const Settings& settings);

}  // namespace shoal::detail
