#include "comm/survivors.hpp"

#include <algorithm>

#include "base/fail.hpp"
#include "base/text.hpp"

namespace shoal::detail {

std::vector<int> survivors_of(const CommImpl& group) {
  const Context& context = group.context;
  std::vector<int> survivors = group.world_ranks;
  if (NetTransport* net = context.net()) {
    std::vector<int> remote = survivors;
    std::erase_if(remote, [&](int rank) { return context.allocator.segment().is_here(rank); });
    net->survey(remote, deadline_after(group.settings.timeout));
  }
  std::erase_if(survivors, [&](int rank) { return context.liveness_of(rank) != Liveness::alive; });
  return survivors;
}

// Two sides of a cut count each other among those who may be running, so at most one of them is a
// strict majority. Nobody takes back a rank that it has given up, so that holds for later shrinks.
void check_quorum(const CommImpl& group, const Communicator& shrunk) {
  const Context& context = group.context;
  const auto is_here = [&](int rank) { return context.allocator.segment().is_here(rank); };
  const std::vector<int>& members = group.world_ranks;
  if (shrunk.size() == group.size() || std::all_of(members.begin(), members.end(), is_here)) return;

  // The survivors keep their order.
  const std::vector<int>& survivors = CommImpl::of(shrunk)->world_ranks;
  std::vector<int> missing;
  std::vector<int> evidence;
  for (int rank = 0, kept = 0; rank < group.size(); ++rank) {
    if (kept < shrunk.size() && survivors[kept] == members[rank]) {
      ++kept;
      continue;
    }
    missing.push_back(rank);
    evidence.push_back(static_cast<int>(
        is_here(members[rank]) ? Evidence::certain : context.net()->evidence_of(members[rank])));
  }
  shrunk.all_reduce(evidence, evidence, Reduce::max);

  // A refusal is a death, unless the network is known to be at fault.
  if (std::count(evidence.begin(), evidence.end(), static_cast<int>(Evidence::presumed)) == 0)
    return;
  std::vector<int> unreachable;
  for (std::size_t i = 0; i < missing.size(); ++i) {
    if (evidence[i] != static_cast<int>(Evidence::certain)) unreachable.push_back(missing[i]);
  }
  if (survivors.size() > unreachable.size()) return;
  // Not `peer_died`, on which programs call shrink again.
  fail(ErrorCode::system,
       "shrink on \"{}\": {} {} cannot be reached, but may be running. Only a majority may go on, "
       "and this side has {} of {} ranks. Mend the network or the hosts, and restart the job.",
       group.name, unreachable.size() == 1 ? "rank" : "ranks", ranges_of(unreachable),
       survivors.size(), survivors.size() + unreachable.size());
}

}  // namespace shoal::detail
