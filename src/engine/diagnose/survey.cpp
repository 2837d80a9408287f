#include "engine/diagnose/survey.hpp"

#include <algorithm>
#include <set>
#include <thread>

#include "support/clock.hpp"
#include "transport/net/frame.hpp"

namespace shoal::detail {
namespace {

constexpr std::chrono::seconds survey_limit(2);
// A little longer than a network thread's longest sleep.
constexpr std::chrono::milliseconds request_period(300);

// See `StatusRelay` for the other side.
class Survey {
 public:
  Survey(const Segment& segment, const std::optional<SurveyScope>& scope)
      : segment_(segment), scope_(scope), ranks_(segment.ranks()), hosts_(segment.ranks()) {
    for (int rank = 0; rank < segment.ranks(); ++rank) {
      const int host = status_of(rank).host;
      hosts_[rank] = std::max(host - 1, 0);
      ranks_[rank] = {.rank = rank, .state = host == 0 ? RankState::starting : RankState::silent};
      if (host != 0 && !segment.is_here(rank) && !scope) missing_[rank] = status_of(rank).answers;
    }
    for (const int rank : scope ? scope->members : std::span<const int>()) {
      if (!segment.is_here(rank)) missing_[rank] = status_of(rank).answers;
    }
  }

  JobReport run() && {
    read_local_ranks();
    const bool has_relay = std::ranges::count(ranks_, RankState::running, &RankReport::state) != 0;
    const Clock::time_point start = Clock::now();
    for (int round = 0; has_relay && is_incomplete() && Clock::now() < start + survey_limit;) {
      if (Clock::now() >= start + round * request_period) request(/*from_all=*/round++ >= 2);
      if (scope_) scope_->poll_network();
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
      // The hosts' reports are compared, so they should be of about the same moment.
      if (take_answers()) read_local_ranks();
    }
    for (const auto& [rank, answers] : missing_) ranks_[rank].state = status_of(rank).end;
    return {std::move(ranks_), std::move(hosts_)};
  }

 private:
  RemoteStatus& status_of(int rank) const { return segment_.record(rank).remote_status; }
  bool may_answer(int rank) const { return status_of(rank).end == RankState::silent; }
  bool is_incomplete() const {
    return std::ranges::any_of(missing_, [&](const auto& each) { return may_answer(each.first); });
  }

  void read_local_ranks() {
    const auto group = scope_ ? std::optional(scope_->group) : std::nullopt;
    for (RankReport& report : report_local_ranks(segment_, group))
      ranks_[report.rank] = std::move(report);
  }

  // One rank of each host is enough, unless it is stopped, and each that is asked takes
  // descriptors.
  void request(bool from_all) const {
    std::set<int> asked_hosts;
    for (const auto& [rank, answers] : missing_) {
      if (from_all || !may_answer(rank) || asked_hosts.insert(hosts_[rank]).second)
        status_of(rank).is_wanted = true;
    }
    for (int rank = 0; rank < segment_.ranks(); ++rank) {
      if (segment_.is_here(rank)) segment_.record(rank).has_status_requests = true;
    }
  }

  // Its holder may be replacing the answer. Then the result is empty.
  std::vector<RankReport> read_answer(Address address) const {
    Region& region = segment_.region(static_cast<int>(address >> Region::offset_bits));
    const std::uint64_t offset = address % address_of(1, 0);
    std::uint64_t length = 0;
    const auto read = [&](std::uint64_t from, std::size_t bytes, void* into) {
      return region.holds(from, bytes) && region.read(from, bytes, static_cast<std::byte*>(into));
    };
    if (!read(offset, sizeof length, &length) || length > Frame::largest_report) return {};
    std::string bytes(length, '\0');
    if (!read(offset + sizeof length, length, bytes.data())) return {};
    return decode_reports(bytes, segment_.ranks());
  }

  bool take_answers() {
    std::vector<int> answered;
    for (auto& [rank, seen] : missing_) {
      const std::uint64_t answers = status_of(rank).answers;
      if (std::exchange(seen, answers) == answers) continue;
      for (RankReport& report : read_answer(status_of(rank).answer)) {
        answered.push_back(report.rank);
        ranks_[report.rank] = std::move(report);
      }
    }
    for (const int rank : answered) missing_.erase(rank);
    return !answered.empty();
  }

  const Segment& segment_;
  const std::optional<SurveyScope>& scope_;
  std::vector<RankReport> ranks_;
  std::vector<int> hosts_;
  std::map<int, std::uint64_t> missing_;  // Remote ranks, and their counts of earlier answers.
};

}  // namespace

JobReport::JobReport(std::vector<RankReport> all, std::vector<int> hosts)
    : ranks(std::move(all)), hosts(std::move(hosts)) {
  for (const RankReport& rank : ranks) {
    for (const MemberReport& member : rank.groups) {
      const auto own = std::ranges::find(member.members, rank.rank);
      if (own == member.members.end()) continue;
      GroupReport& group = groups[member.progress.id];
      if (group.members.empty())
        group = {&member, std::vector<const MemberReport*>(member.members.size())};
      // A rank that lists the members in another order is about to fail with a mismatch.
      if (member.members == group.any->members)
        group.members[own - member.members.begin()] = &member;
    }
  }
}

JobReport survey_job(const Segment& segment, const std::optional<SurveyScope>& scope) {
  return Survey(segment, scope).run();
}

}  // namespace shoal::detail
