#include "engine/diagnose/stragglers.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "shoal/traits.hpp"

namespace shoal::detail {
namespace {

// Ranks that arrive together differ by less, just in how soon each is woken.
constexpr std::int64_t min_lateness_us = 500;
// On a busy machine any rank is last now and then. A straggler is so in this many calls, in this
// share of them, and makes the others wait this many times longer than they make it wait.
constexpr std::size_t min_late_calls = 8;
constexpr double min_late_share = 0.1;
constexpr std::int64_t min_imbalance = 4;

// Of the collectives of one kind.
struct Arrivals {
  std::size_t calls = 0;
  std::map<int, std::vector<std::int64_t>> lateness_us;  // By rank, in the calls where it was last.
  std::map<int, std::vector<std::int64_t>> waited_us;    // By rank, in the other calls.
};

std::int64_t upper_median(std::vector<std::int64_t> values) {
  const auto middle = values.begin() + std::ssize(values) / 2;
  std::nth_element(values.begin(), middle, values.end());
  return *middle;
}

// Ranks are compared with the median, so that up to half of them can be last together.
void add_call(const std::map<int, CallWait>& waits, Arrivals& arrivals) {
  std::vector<std::int64_t> elapsed;
  std::vector<std::int64_t> stalls;
  for (const auto& [rank, wait] : waits) {
    elapsed.push_back(wait.elapsed_us);
    stalls.push_back(wait.longest_stall_us);
  }
  const std::int64_t least = std::ranges::min(elapsed);
  const std::int64_t spread = upper_median(elapsed) - least;
  // A late rank stops the others in one stall. Without this bound, a rank that happens never to
  // stall in a large call would seem late by the whole call.
  const std::int64_t lateness = std::min(spread, upper_median(stalls));
  ++arrivals.calls;
  if (lateness < std::max(min_lateness_us, least / 8)) return;
  for (const auto& [rank, wait] : waits) {
    if (wait.elapsed_us - least < spread / 2) {
      arrivals.lateness_us[rank].push_back(lateness);
    } else {
      arrivals.waited_us[rank].push_back(std::min(wait.elapsed_us - least, lateness));
    }
  }
}

// Goes through the calls that all the members which have reported still remember.
std::map<Collective, Arrivals> count_arrivals(const GroupReport& group) {
  std::uint64_t forgotten = 0;
  std::uint64_t last = UINT64_MAX;
  for (const MemberReport* member : group.members) {
    if (member == nullptr) continue;
    forgotten = std::max(forgotten, member->progress.finished - member->waits.size());
    last = std::min(last, member->progress.finished);
  }
  std::map<Collective, Arrivals> by_kind;
  for (std::uint64_t number = last; number > forgotten; --number) {
    std::map<int, CallWait> waits;
    for (int rank = 0; rank < group.size(); ++rank) {
      if (const MemberReport* member = group.members[rank])
        waits[rank] =
            member->waits[member->waits.size() - 1 - (member->progress.finished - number)];
    }
    const Collective kind = waits.begin()->second.collective;
    if (!has_root(kind)) add_call(waits, by_kind[kind]);
  }
  return by_kind;
}

std::string plural_of(Collective collective) {
  std::string name(to_string(collective));
  if (is_uneven(collective)) name = "uneven " + name.substr(0, name.rfind('_'));
  std::ranges::replace(name, '_', '-');
  return name + 's';
}

}  // namespace

std::vector<Straggler> find_stragglers(const GroupReport& group) {
  std::multimap<std::int64_t, Straggler, std::greater<>> by_cost;
  for (auto& [kind, arrivals] : count_arrivals(group)) {
    for (const auto& [rank, lateness] : arrivals.lateness_us) {
      const double share =
          static_cast<double>(lateness.size()) / static_cast<double>(arrivals.calls);
      // With the median and the cap, one long pause neither makes a straggler nor hides one.
      const std::int64_t typical = upper_median(lateness);
      const std::int64_t cost = typical * std::ssize(lateness);
      std::int64_t waited = 0;
      for (const std::int64_t each : arrivals.waited_us[rank])
        waited += std::min(each, 2 * typical);
      if (lateness.size() >= min_late_calls && share >= min_late_share &&
          cost >= min_imbalance * waited) {
        by_cost.emplace(cost, Straggler{rank, kind, share, std::chrono::microseconds(typical), {}});
      }
    }
  }
  std::vector<Straggler> found;
  for (auto& [cost, straggler] : by_cost) {
    if (std::ranges::count(found, straggler.rank, &Straggler::rank) != 0) continue;
    const int job_rank = group.job_rank(straggler.rank);
    straggler.text = fmt::format(
        "rank {}{} {}", straggler.rank,
        job_rank == straggler.rank ? "" : fmt::format(" (rank {} of the job)", job_rank),
        describe_lateness(straggler));
    found.push_back(std::move(straggler));
  }
  return found;
}

std::string describe_lateness(const Straggler& straggler) {
  return fmt::format("arrived last in {:.0f}% of {}, by {}", 100 * straggler.share,
                     plural_of(straggler.collective), describe_duration(straggler.lateness));
}

std::string describe_duration(std::chrono::duration<double> length) {
  const bool is_short = length.count() < 1;
  const double number = length.count() * (is_short ? 1000 : 1);
  return fmt::format("{:.{}f} {}", number, number < 9.95 ? 1 : 0, is_short ? "ms" : "s");
}

}  // namespace shoal::detail
