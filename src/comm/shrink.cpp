// `Communicator::shrink`: after a failure, the surviving ranks agree on a new communicator.
#include <algorithm>
#include <thread>

#include "base/fail.hpp"
#include "base/text.hpp"
#include "comm/subgroups.hpp"
#include "engine/progress/callbacks.hpp"

namespace shoal {
namespace detail {
namespace {

using MemberState = Group::MemberState;

// Waits until each member has begun to shrink the group, or never will. Returns the world ranks of
// those that have destroyed it. That cannot be undone, so all survivors get the same list.
std::vector<int> await_members(const CommImpl& old) {
  using namespace std::chrono_literals;
  const Clock::time_point deadline = deadline_after(old.settings.timeout);
  for (std::chrono::microseconds pause = 50us;;
       pause = std::min<decltype(pause)>(2 * pause, 25ms)) {
    std::vector<int> awaited;
    std::vector<int> destroyed;
    const std::vector<MemberState> members = old.group->poll_members();
    for (int rank = 0; rank < old.size(); ++rank) {
      if (members[rank] == MemberState::awaited) awaited.push_back(rank);
      if (members[rank] == MemberState::has_destroyed) destroyed.push_back(old.world_ranks[rank]);
    }
    if (awaited.empty()) return destroyed;
    if (Clock::now() >= deadline) {
      fail(ErrorCode::timeout,
           "shrink on \"{}\": timed out after {:g} s, waiting for {}. Every survivor must call it.",
           old.name, old.settings.timeout.count(), rank_phrase(awaited));
    }
    old.context.progress.poll();
    old.group->check_interrupt();
    const NoCancellation no_cancellation;
    std::this_thread::sleep_for(pause);
  }
}

// The world ranks of the members that have neither died nor left. Waits for other hosts to answer.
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

// Prevents a split brain. It is a collective on `shrunk`, the survivors of `group`, and throws on
// all of them alike if the unreachable members could be continuing as well.
//
// Each side of a network partition counts the other as possibly running, so at most one side has a
// strict majority. A rank that was given up is never taken back, so that also holds for later
// shrinks.
void check_quorum(const CommImpl& group, const Communicator& shrunk) {
  const Context& context = group.context;
  const auto is_here = [&](int rank) { return context.allocator.segment().is_here(rank); };
  const std::vector<int>& members = group.world_ranks;
  if (shrunk.size() == group.size() || std::ranges::all_of(members, is_here)) return;

  // One pass finds the missing ranks, since the survivors keep their order.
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

  // A refused connection counts as a death, unless a silent peer puts the network in doubt.
  if (std::ranges::count(evidence, static_cast<int>(Evidence::presumed)) == 0) return;
  std::vector<int> unreachable;
  for (std::size_t i = 0; i < missing.size(); ++i) {
    if (evidence[i] != static_cast<int>(Evidence::certain)) unreachable.push_back(missing[i]);
  }
  if (survivors.size() > unreachable.size()) return;
  // The code is not `peer_died`, since programs answer that by calling shrink again.
  fail(ErrorCode::system,
       "shrink on \"{}\": {} cannot be reached, but may be running. Only a majority may go on, "
       "and this side has {} of {} ranks. Mend the network or the hosts, and restart the job.",
       group.name, rank_phrase(unreachable), survivors.size(),
       survivors.size() + unreachable.size());
}

// Checks, by a barrier, that all members of `shrunk` have made the same group from `old`.
void confirm_members(const Communicator& shrunk, const CommImpl& old, Teardown notice) {
  const CommImpl& child = *CommImpl::of(shrunk);
  notice.count = child.group->id();
  const TeardownState::Notice published(child.context.teardown, notice);
  try {
    shrunk.barrier();
    check_quorum(old, shrunk);
  } catch (const Error&) {
    // A member that passed the barrier will shrink the new group, and must not count us as gone.
    child.group->begin_shrink();
    throw;
  }
}

}  // namespace
}  // namespace detail

using detail::Teardown;

// Survivors that see the same deaths make the same group, and pass its barrier. One that has missed
// a death waits for the dead rank in that barrier, fails, and finds the others when it retries.
Communicator Communicator::shrink() const {
  detail::CommImpl& old = *impl_;
  old.check_process();
  detail::check_may_block();
  const Teardown notice{.group = old.group->id(), .kind = Teardown::Kind::shrinking};
  const detail::TeardownState::Notice published(old.context.teardown, notice);
  old.group->begin_shrink();
  const std::vector<int> destroyed = detail::await_members(old);
  std::vector<int> survivors = detail::survivors_of(old);
  std::erase_if(survivors, [&](int rank) { return std::ranges::count(destroyed, rank) != 0; });
  const std::uint64_t id = old.shrink_ids->next(detail::hash_of(survivors).value());
  const auto child = detail::make_child(old, id, std::move(survivors), old.name, old.settings);
  child->shrink_ids = old.shrink_ids;
  Communicator shrunk(child);
  detail::confirm_members(shrunk, old, notice);
  return shrunk;
}

Communicator Communicator::shrink(const std::vector<int>& excluded, const Options& options) const {
  impl_->check_process();
  detail::check_may_block();
  Teardown notice{.group = impl_->group->id(), .kind = Teardown::Kind::shrinking};
  std::vector<bool> is_excluded(size());
  for (const int each : excluded) {
    detail::check_rank("shrink", each, size());
    if (each == rank()) {
      detail::fail(ErrorCode::invalid_argument,
                   "shrink: rank {} is excluded. Only the ranks that remain make this call.", each);
    }
    is_excluded[each] = true;
    notice.exempt(world_ranks()[each]);
  }
  std::vector<int> kept;
  for (int each = 0; each < size(); ++each) {
    if (!is_excluded[each]) kept.push_back(each);
  }
  Options named = options;
  if (named.name.empty()) named.name = name();
  Communicator shrunk = detail::derive(*impl_, kept, named, "shrink");
  detail::confirm_members(shrunk, *impl_, notice);
  return shrunk;
}

}  // namespace shoal
