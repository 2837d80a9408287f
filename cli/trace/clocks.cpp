// Each dependency between two calls limits the difference of their clocks' offsets, and so does a
// limit on drift. That is a system of difference constraints, which Bellman-Ford solves. The
// offsets are the middle between its least and its greatest solution.
#include "trace/clocks.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <tuple>

namespace shoal::cli {
namespace {

using trace_format::CallRecord;

constexpr double unbounded = std::numeric_limits<double>::infinity();
constexpr double rounding = 0.25;  // In nanoseconds.

// What is known of one exchange, a collective or a message. It took place between these two times.
struct Interval {
  double last_start = -unbounded;
  double first_end = unbounded;

  void narrow(Interval other) {
    last_start = std::max(last_start, other.last_start);
    first_end = std::min(first_end, other.first_end);
  }
};
// By group and number, and for a message also by sender and receiver.
using Intervals = std::map<std::tuple<std::uint64_t, std::uint64_t, int, int>, Interval>;

// The limits of a clock's offset at one of its own times, which starts or ends an exchange.
struct OffsetBound {
  double time;
  std::size_t exchange;
  bool is_start;
  double least = -unbounded;
  double most = unbounded;
};

// The ranks that read one clock. Its times count from its first rank's start, so that a double
// holds them exactly.
struct SharedClock {
  const trace_format::Header& first() const { return ranks.front()->header; }
  bool has_least() const { return std::isfinite(bounds.front().least); }
  bool has_most() const { return std::isfinite(bounds.front().most); }

  std::vector<RankTrace*> ranks;
  std::vector<OffsetBound> bounds;  // In order of time. There is at least one.
  bool is_aligned = false;          // Each bound's two limits are then equal.
  bool uses_wall_clock = false;
};

Intervals intervals_of(const SharedClock& clock) {
  Intervals intervals;
  const std::int64_t origin = clock.first().started;
  for (const RankTrace* rank : clock.ranks) {
    for (const CallRecord& call : rank->calls) {
      if (call.number == 0) continue;
      const bool is_source = (call.flags & CallRecord::source) != 0;
      Interval interval;
      if (is_source) interval.last_start = static_cast<double>(call.start - origin);
      if ((call.flags & CallRecord::sink) != 0 &&
          rank->names[call.outcome] == trace_format::success) {
        interval.first_end = static_cast<double>(call.end - origin);
      }
      std::pair ends(-1, -1);
      if ((call.flags & CallRecord::transfer) != 0) ends = {call.peer, rank->header.rank};
      if (is_source) std::swap(ends.first, ends.second);
      intervals[{call.group, call.number, ends.first, ends.second}].narrow(interval);
    }
  }
  return intervals;
}

// Returns the number of exchanges.
std::size_t list_bounds(std::vector<SharedClock>& clocks) {
  std::map<Intervals::key_type, std::size_t> exchanges;
  for (SharedClock& clock : clocks) {
    // Exchange 0 has no end, so this limits nothing.
    clock.bounds.push_back({0, 0, true});
    if (clocks.size() == 1) break;
    for (const auto& [key, own] : intervals_of(clock)) {
      const std::size_t exchange = exchanges.emplace(key, exchanges.size() + 1).first->second;
      if (std::isfinite(own.last_start)) clock.bounds.push_back({own.last_start, exchange, true});
      if (std::isfinite(own.first_end)) clock.bounds.push_back({own.first_end, exchange, false});
    }
    std::ranges::sort(clock.bounds, {}, &OffsetBound::time);
  }
  return exchanges.size() + 1;
}

// Narrows a clock's bounds by the exchanges' aligned times. Returns whether any changed.
bool tighten(std::vector<OffsetBound>& bounds, const std::vector<Interval>& exchanges,
             double drift) {
  bool has_changed = false;
  const auto limit = [&](OffsetBound& bound, double least, double most) {
    has_changed |= least > bound.least + rounding || most < bound.most - rounding;
    bound.least = std::max(bound.least, least);
    bound.most = std::min(bound.most, most);
  };
  for (OffsetBound& bound : bounds) {
    const Interval& exchange = exchanges[bound.exchange];
    if (bound.is_start) {
      limit(bound, -unbounded, exchange.first_end - bound.time);
    } else {
      limit(bound, exchange.last_start - bound.time, unbounded);
    }
  }
  const auto limit_by = [&](OffsetBound& bound, const OffsetBound& neighbour) {
    const double change = drift * std::abs(bound.time - neighbour.time);
    limit(bound, neighbour.least - change, neighbour.most + change);
  };
  for (std::size_t i = 1; i < bounds.size(); ++i) limit_by(bounds[i], bounds[i - 1]);
  for (std::size_t i = bounds.size() - 1; i > 0; --i) limit_by(bounds[i - 1], bounds[i]);
  return has_changed;
}

void narrow_exchanges(std::vector<Interval>& exchanges, const std::vector<OffsetBound>& bounds) {
  for (const OffsetBound& bound : bounds) {
    exchanges[bound.exchange].narrow(bound.is_start
                                         ? Interval{bound.time + bound.least, unbounded}
                                         : Interval{-unbounded, bound.time + bound.most});
  }
}

// Bounds the clocks that are not aligned. Returns false if they must drift faster than `drift`.
bool bound_offsets(std::vector<SharedClock>& clocks, std::size_t exchange_count, double drift) {
  std::vector<Interval> exchanges(exchange_count);
  for (SharedClock& clock : clocks) {
    if (clock.is_aligned) {
      narrow_exchanges(exchanges, clock.bounds);
    } else {
      for (OffsetBound& bound : clock.bounds) bound = {bound.time, bound.exchange, bound.is_start};
    }
  }
  const auto holds = [](const OffsetBound& bound) { return bound.least <= bound.most + rounding; };
  for (std::size_t sweep = 0; sweep < 2 * clocks.size() + 16; ++sweep) {
    bool has_changed = false;
    bool all_hold = true;
    for (SharedClock& clock : clocks) {
      if (clock.is_aligned || !tighten(clock.bounds, exchanges, drift)) continue;
      has_changed = true;
      all_hold &= std::ranges::all_of(clock.bounds, holds);
      narrow_exchanges(exchanges, clock.bounds);
    }
    if (!all_hold || !has_changed) return all_hold;
  }
  return false;
}

// Aligns the clocks that are bounded on both sides, or else those on one. Data that flows only one
// way gives one limit, at which the fastest message takes no time. False if none has a limit.
bool align_bounded(std::vector<SharedClock>& clocks) {
  for (const auto& sides : {std::pair(true, true), {true, false}, {false, true}}) {
    bool any = false;
    for (SharedClock& clock : clocks) {
      if (clock.is_aligned || std::pair(clock.has_least(), clock.has_most()) != sides) continue;
      for (OffsetBound& bound : clock.bounds) {
        bound.least = bound.most = std::midpoint(sides.first ? bound.least : bound.most,
                                                 sides.second ? bound.most : bound.least);
      }
      any = clock.is_aligned = true;
    }
    if (any) return true;
  }
  return false;
}

// Offsets count from `origin`, a time since 1970.
void find_offsets(std::vector<SharedClock>& clocks, std::int64_t origin) {
  // Under 1, so that time never runs backwards.
  constexpr double max_drift = 0.25;
  const std::size_t exchanges = list_bounds(clocks);
  for (SharedClock& clock : clocks) {
    while (!clock.is_aligned) {
      // The least drift that the calls allow gives the narrowest bounds.
      double drift = 0;
      while (!bound_offsets(clocks, exchanges, drift) && drift < max_drift)
        drift = std::max(2 * drift, 1e-7);
      if (align_bounded(clocks)) continue;
      for (OffsetBound& bound : clock.bounds)
        bound.least = bound.most = static_cast<double>(clock.first().started_since_1970 - origin);
      clock.is_aligned = true;
      clock.uses_wall_clock = &clock != &clocks.front();
    }
  }
}

double offset_at(const std::vector<OffsetBound>& bounds, double time) {
  const auto next = std::ranges::upper_bound(bounds, time, {}, &OffsetBound::time);
  if (next == bounds.begin()) return next->least;
  const OffsetBound& last = *std::prev(next);
  if (next == bounds.end()) return last.least;
  return std::lerp(last.least, next->least, (time - last.time) / (next->time - last.time));
}

}  // namespace

void align_clocks(JobTrace& job) {
  std::vector<SharedClock> clocks;
  for (RankTrace& rank : job) {
    const auto same = std::ranges::find(clocks, rank.header.clock,
                                        [](const SharedClock& each) { return each.first().clock; });
    (same != clocks.end() ? *same : clocks.emplace_back()).ranks.push_back(&rank);
  }
  const std::int64_t job_origin = job.front().header.started_since_1970;
  find_offsets(clocks, job_origin);
  for (const SharedClock& clock : clocks) {
    const std::int64_t origin = clock.first().started;
    const auto align = [&](std::int64_t& time) {
      const auto own = static_cast<double>(time - origin);
      // Only a damaged file reaches the limits.
      time = job_origin + std::llround(std::clamp(own + offset_at(clock.bounds, own), -2e18, 2e18));
    };
    for (RankTrace* rank : clock.ranks) {
      rank->is_aligned_by_wall_clock = clock.uses_wall_clock;
      align(rank->header.started);
      if (rank->state == RankTrace::State::left) align(rank->header.left);
      for (CallRecord& call : rank->calls) {
        align(call.start);
        align(call.end);
      }
    }
  }
}

}  // namespace shoal::cli
