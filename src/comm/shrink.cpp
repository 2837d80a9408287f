// Communicators of the ranks that go on after a failure.
#include <algorithm>
#include <thread>

#include "base/fail.hpp"
#include "base/text.hpp"
#include "comm/subgroups.hpp"
#include "comm/survivors.hpp"
#include "engine/progress/callbacks.hpp"

namespace shoal {
namespace detail {
namespace {

using Attendance = Group::Attendance;

// Waits until each member has begun to shrink the group or never will. Returns those that have
// destroyed it instead, as ranks of the job. Nothing undoes that, so all survivors find the same.
std::vector<int> await_members(const CommImpl& old) {
  using namespace std::chrono_literals;
  const Clock::time_point deadline = deadline_after(old.settings.timeout);
  for (std::chrono::microseconds pause = 50us;;
       pause = std::min<decltype(pause)>(2 * pause, 25ms)) {
    std::vector<int> awaited;
    std::vector<int> absent;
    const std::vector<Attendance> members = old.group->poll_attendance();
    for (int rank = 0; rank < old.size(); ++rank) {
      if (members[rank] == Attendance::awaited) awaited.push_back(rank);
      if (members[rank] == Attendance::has_destroyed) absent.push_back(old.world_ranks[rank]);
    }
    if (awaited.empty()) return absent;
    if (Clock::now() >= deadline) {
      fail(ErrorCode::timeout,
           "shrink on \"{}\": timed out after {:g} s, waiting for {} {}. Every survivor must call "
           "it.",
           old.name, old.settings.timeout.count(), awaited.size() == 1 ? "rank" : "ranks",
           ranges_of(awaited));
    }
    old.context.progress.poll();
    old.group->check_interrupt();
    const NoCancellation no_cancellation;
    std::this_thread::sleep_for(pause);
  }
}

// Meets the members of a group that has been shrunk from `old`.
void meet_in(const Communicator& shrunk, const CommImpl& old, Teardown notice) {
  const CommImpl& child = *CommImpl::of(shrunk);
  notice.count = child.group->id();
  const TeardownState::Notice shown(child.context.teardown, notice);
  try {
    shrunk.barrier();
    check_quorum(old, shrunk);
  } catch (const Error&) {
    // A member that got through will shrink this group, and must not take us for gone.
    child.group->begin_shrink();
    throw;
  }
}

}  // namespace
}  // namespace detail

using detail::Teardown;

// Survivors that see the same deaths make the same group, and meet in its barrier. One that has
// missed a death waits for the dead rank there, fails, and on trying again finds the others.
Communicator Communicator::shrink() const {
  detail::CommImpl& old = *impl_;
  old.check_process();
  detail::check_may_block();
  const Teardown notice{.group = old.group->id(), .kind = Teardown::Kind::shrinking};
  const detail::TeardownState::Notice shown(old.context.teardown, notice);
  old.group->begin_shrink();
  const std::vector<int> absent = detail::await_members(old);
  std::vector<int> survivors = detail::survivors_of(old);
  std::erase_if(survivors,
                [&](int rank) { return std::count(absent.begin(), absent.end(), rank) != 0; });
  const std::uint64_t id = old.shrink_ids->next(detail::hash_of(survivors).value());
  const auto child = detail::make_child(old, id, std::move(survivors), old.name, old.settings);
  child->shrink_ids = old.shrink_ids;
  Communicator shrunk(child);
  detail::meet_in(shrunk, old, notice);
  return shrunk;
}

Communicator Communicator::shrink(const std::vector<int>& excluded, const Options& options) const {
  impl_->check_process();
  detail::check_may_block();
  Teardown notice{.group = impl_->group->id(), .kind = Teardown::Kind::shrinking};
  std::vector<bool> is_excluded(size());
  for (const int each : excluded) {
    if (each < 0 || each >= size()) {
      detail::fail(ErrorCode::invalid_argument,
                   "shrink: there is no rank {}. The ranks are 0 to {}.", each, size() - 1);
    }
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
  detail::meet_in(shrunk, *impl_, notice);
  return shrunk;
}

}  // namespace shoal
