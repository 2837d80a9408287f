#include "select/picture.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <utility>

#include "schedule/domains.hpp"

namespace shoal::detail {
namespace {

using Message = Explanation::Message;
using Round = Explanation::Round;

constexpr int max_ranks_in_full = 16;
constexpr int ranks_in_excerpt = 12;
constexpr int max_rounds_in_full = 32;
constexpr int first_rounds = 10;
constexpr int last_rounds = 4;

std::vector<Round> rounds_to_picture(int total) {
  std::vector<Round> rounds;
  for (int number = 1; number <= total; ++number) {
    if (total <= max_rounds_in_full || number <= first_rounds || number > total - last_rounds) {
      rounds.push_back({number, {}});
    }
  }
  return rounds;
}

class RoundCollector {
 public:
  RoundCollector(BuildSchedule build, RankInfo info, const std::vector<int>& ranks)
      : build_(build), info_(info), pictured_(info.size) {
    for (const int rank : ranks) pictured_[rank] = true;
  }

  Schedule schedule_of(int rank) const {
    RankInfo info = info_;
    info.rank = rank;
    return build_(info);
  }

  // A message between two pictured ranks is added for its receiver, which knows what it is for.
  void add_messages(int rank, const Schedule& schedule, Round& round) {
    Message outward{.from = rank, .to = info_.size, .count = 0};
    Message inward{.from = info_.size, .to = rank, .count = 0};
    for (const Step& step : schedule.steps) {
      if (step.round + 1 != round.number) continue;
      for (const StepOperand& to : step.destinations) {
        if (to.is_peer() && !pictured_[to.peer]) merge(outward, {rank, to.peer, step.slices.count});
      }
      for (const StepOperand& from : step.sources) {
        if (!from.is_peer()) continue;
        const Message message{from.peer, rank, step.slices.count, step.sources.size() > 1};
        if (pictured_[from.peer]) {
          round.messages.push_back(message);
        } else {
          merge(inward, message);
        }
      }
    }
    if (inward.count > 0) round.messages.push_back(inward);
    if (outward.count > 0) {
      outward.reduced = reducing_rounds(outward.to)[round.number - 1];
      round.messages.push_back(outward);
    }
  }

 private:
  static void merge(Message& merged, const Message& next) {
    const int count = merged.count + 1;
    if (next.from < merged.from || next.to < merged.to) merged = next;
    merged.count = count;
  }

  const std::vector<bool>& reducing_rounds(int rank) {
    std::vector<bool>& rounds = reducing_rounds_[rank];
    if (rounds.empty()) {
      const Schedule schedule = schedule_of(rank);
      rounds.resize(schedule.rounds);
      for (const Step& step : schedule.steps) {
        if (step.sources.size() > 1) rounds[step.round] = true;
      }
    }
    return rounds;
  }

  BuildSchedule build_;
  RankInfo info_;
  std::vector<bool> pictured_;
  std::map<int, std::vector<bool>> reducing_rounds_;
};

// Up to `most` of the tier's domains among `ranks`: those of the root and of the requested rank,
// and then the first.
std::vector<std::span<const int>> some_domains(RankInfo info, std::span<const int> ranks, int tier,
                                               std::size_t most) {
  const Domains& domains = *info.domains;
  const int first = domains.domain_of(tier, ranks.front());
  const int last = domains.domain_of(tier, ranks.back());
  std::set<int> chosen;
  for (const int rank : {info.root, info.rank}) {
    const int domain = domains.domain_of(tier, rank);
    if (domain >= first && domain <= last) chosen.insert(domain);
  }
  for (int domain = first; domain <= last && chosen.size() < most; ++domain) chosen.insert(domain);
  std::vector<std::span<const int>> found;
  found.reserve(chosen.size());
  for (const int domain : chosen) found.push_back(domains.ranks(tier, domain));
  return found;
}

std::vector<int> ranks_of_each_level(RankInfo info) {
  const Domains& domains = *info.domains;
  const bool all = info.size <= max_ranks_in_full;
  std::vector<std::span<const int>> parents;
  const std::array ends{domains.ranks(0, 0).front(), domains.ranks(0, domains.count(0) - 1).back()};
  parents.emplace_back(ends);
  for (int tier = 0; tier <= domains.last_tier(); ++tier) {
    const bool is_last = tier == domains.last_tier();
    if (!domains.is_physical(tier) && !is_last) continue;
    const std::size_t most = all ? max_ranks_in_full
                             : is_last
                                 ? std::max<std::size_t>(2, max_ranks_in_full / parents.size())
                                 : 2;
    for (const std::span<const int> parent : std::exchange(parents, {})) {
      std::ranges::copy(some_domains(info, parent, tier, most), std::back_inserter(parents));
    }
  }
  std::vector<int> ranks(parents.size());
  std::ranges::transform(parents, ranks.begin(), [](auto single) { return single.front(); });
  return ranks;
}

}  // namespace

std::vector<int> ranks_to_picture(Collective collective, RankInfo info) {
  if (info.domains->outermost_tier()) return ranks_of_each_level(info);
  const bool all = info.size <= max_ranks_in_full;
  std::vector<int> ranks(all ? info.size : ranks_in_excerpt);
  int first = std::min(info.rank - info.rank % ranks_in_excerpt, info.size - ranks_in_excerpt);
  if (has_root(collective)) first = info.root;
  for (int i = 0; i < std::ssize(ranks); ++i) ranks[i] = all ? i : (first + i) % info.size;
  if (!info.hosts.empty()) {
    std::ranges::stable_sort(ranks, {}, [&](int rank) { return info.hosts[rank]; });
  }
  return ranks;
}

std::vector<Round> picture_of(BuildSchedule build, RankInfo info, const std::vector<int>& ranks,
                              int rounds) {
  std::vector<Round> picture = rounds_to_picture(rounds);
  RoundCollector collector(build, info, ranks);
  for (const int rank : ranks) {
    const Schedule schedule = collector.schedule_of(rank);
    for (Round& round : picture) collector.add_messages(rank, schedule, round);
  }
  const auto ends = [](const Message& each) { return std::pair(each.from, each.to); };
  for (Round& round : picture) std::ranges::sort(round.messages, {}, ends);
  return picture;
}

}  // namespace shoal::detail
