#include "engine/diagnose/id_mismatch.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <utility>

namespace shoal::detail {
namespace {

// Another thread of either rank gets this long to make the missing group.
constexpr std::chrono::seconds sibling_grace(3);
// A blocked rank renews its notice many times within this.
constexpr std::chrono::milliseconds max_notice_age(1000);
constexpr std::size_t max_described_siblings = 4;

}  // namespace

IdMismatchDetector::IdMismatchDetector(GroupTransport& transport, TeardownState& notices,
                                       GroupOrigin origin, const void* creator)
    : transport_(transport), notices_(notices), origin_(std::move(origin)), creator_(creator) {}

// A remote member counts as missing until it has answered a probe.
bool IdMismatchDetector::lacks_members() {
  while (first_missing_ < transport_.size() &&
         transport_.control_block_of(first_missing_) != nullptr) {
    ++first_missing_;
  }
  return first_missing_ < transport_.size();
}

void IdMismatchDetector::publish(State state, int awaited) {
  if (!lacks_members()) return;
  Details details{origin_.family,
                  origin_.key,
                  origin_.given_id,
                  reinterpret_cast<std::uintptr_t>(creator_),
                  state,
                  awaited < 0 ? -1 : transport_.world_rank(awaited),
                  {}};
  std::string_view(transport_.name()).copy(details.name.data(), details.name.size() - 1);
  notices_.note_missing_members({.group = transport_.id(),
                                 .kind = Teardown::Kind::lacks_members,
                                 .exempted = std::bit_cast<decltype(Teardown::exempted)>(details)},
                                state != State::has_calls);
}

void IdMismatchDetector::note_calls() { publish(State::has_calls); }
void IdMismatchDetector::note_mismatch() {
  notices_.note_failure_in(origin_.family);
  publish(State::failed);
}

// Empty unless the rank's notice is about this group or a sibling.
std::optional<IdMismatchDetector::Details> IdMismatchDetector::details_of(int rank) const {
  const Teardown notice = transport_.teardown_of(rank);
  const auto details = std::bit_cast<Details>(notice.exempted);
  if (notice.kind != Teardown::Kind::lacks_members || details.family != origin_.family) return {};
  return details;
}

// Follows the waits from a member that is in a sibling, to see whether they lead back here.
bool IdMismatchDetector::is_deadlocked(Clock::time_point now, int awaited, const void* thread) {
  if (awaited < 0 || transport_.control_block_of(awaited) != nullptr) return false;
  const auto first = details_of(awaited);
  if (!first || (first->given_id == 0 && origin_.given_id == 0)) return false;
  // If this rank has had that failure too, this group is its second try.
  if (first->state == State::failed) return !notices_.has_failed_in(origin_.family);
  // One thread may act for several ranks, and is then blocked for all of them.
  if (!transport_.is_remote(awaited) && transport_.within_process() &&
      first->creator == reinterpret_cast<std::uintptr_t>(thread) && is_renewed(now, awaited)) {
    return true;
  }
  bool are_all_blocked = true;
  for (int hops = 0; hops < transport_.size() && awaited != transport_.rank(); ++hops) {
    transport_.ask(awaited);
    const auto details = details_of(awaited);
    if (!details || details->state != State::blocked) return false;
    are_all_blocked &= is_renewed(now, awaited);
    awaited = 0;
    while (awaited < transport_.size() && transport_.world_rank(awaited) != details->awaited)
      ++awaited;
    if (awaited == transport_.size()) return false;
  }
  return awaited == transport_.rank() && are_all_blocked;
}

// Nobody withdraws a notice when its wait ends, so only one that is being renewed counts.
bool IdMismatchDetector::is_renewed(Clock::time_point now, int rank) {
  const std::uint64_t number = transport_.teardown_of(rank).count;
  SeenNotice& seen = last_blocked_[rank];
  if (seen.number != number) {
    seen.was_renewed = now - seen.time < max_notice_age;
    seen.number = number;
    seen.time = now;
  }
  return seen.was_renewed && now - seen.time < max_notice_age / 4;
}

void IdMismatchDetector::claim_sibling_of(int rank, std::vector<Sibling>& claimed) {
  if (transport_.control_block_of(rank) != nullptr) return;
  const Teardown notice = transport_.teardown_of(rank);
  auto details = std::bit_cast<Details>(notice.exempted);
  if (notice.kind != Teardown::Kind::lacks_members || details.family != origin_.family) return;
  details.name.back() = '\0';
  if (origin_.claim(details.key, notice.group)) {
    claimed.push_back({rank, notice.group, details.given_id, details.name.data()});
  }
}

std::vector<IdMismatchDetector::Sibling> IdMismatchDetector::inspect_wait(Clock::time_point now,
                                                                          Clock::duration waited,
                                                                          int awaited,
                                                                          const void* thread) {
  std::vector<Sibling> siblings;
  if (waited < sibling_grace || !lacks_members()) return siblings;
  publish(State::blocked, awaited);
  if (is_deadlocked(now, awaited, thread)) claim_sibling_of(awaited, siblings);
  // There may be as many ids as members.
  for (int rank = 0; !siblings.empty() && rank < transport_.size(); ++rank) {
    claim_sibling_of(rank, siblings);
  }
  return siblings;
}

std::string IdMismatchDetector::describe(const std::vector<Sibling>& siblings) const {
  const std::string own_name = std::string(transport_.name()).substr(0, sizeof(Details::name) - 1);
  const bool names_differ =
      std::ranges::any_of(siblings, [&](const Sibling& each) { return each.name != own_name; });
  const auto given = [&](int rank, std::uint64_t id, const std::string& name) {
    return fmt::format("rank {} gave the id {}{}", rank, id,
                       names_differ ? fmt::format(" and the name \"{}\"", name) : "");
  };
  std::string text = given(transport_.rank(), origin_.given_id, own_name);
  for (std::size_t index = 0; index < std::min(siblings.size(), max_described_siblings); ++index) {
    const Sibling& each = siblings[index];
    text += (index == 0 ? ", but " : ", and ") + given(each.rank, each.given_id, each.name);
  }
  return fmt::format(
      "the members made different sub-communicators, and wait for each other: {}. Every member "
      "must give the same id and name.",
      text);
}

}  // namespace shoal::detail
