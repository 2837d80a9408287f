// Notices that a group's calls can never complete, or have timed out. Used under the group's lock.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "engine/diagnose/stall_timer.hpp"
#include "engine/execute/collective_runner.hpp"
#include "engine/p2p/point_to_point.hpp"
#include "support/clock.hpp"

namespace shoal::detail {

// The collective, and the sends and receives with each peer, are watched separately, so that
// traffic elsewhere hides no stall. A pointer to a `PointToPoint` may be null.
class HangDetector {
 public:
  // Which calls have stalled, and at which step.
  struct StallPoint {
    int peer;  // Of the transfers, or `any_source`. `no_peer` for the collective.
    std::uint64_t steps;
    int waits_for = no_peer;
  };
  struct StallReport {
    Error error;
    StallPoint point;
  };
  // A rank that the calls wait for, and that has instead been tearing down for a while.
  struct BlockingPeer {
    int rank;
    Teardown notice;
    StallPoint point;
  };

  HangDetector(GroupTransport& transport, const CollectiveRunner& runner, Seconds timeout)
      : transport_(transport), runner_(runner), timeout_(timeout) {}
  void set_timeout(Seconds timeout) { timeout_ = timeout; }

  // Finds faults, and a collective's timeout. Also publishes which peer this rank waits for.
  std::optional<StallReport> inspect(Clock::time_point now, PointToPoint* p2p);
  // A transfer may stay open for ever. It times out only once a thread has `waited` for so long.
  std::optional<StallReport> find_timeout(Clock::time_point now, PointToPoint& p2p,
                                          PointToPoint::Pending transfer, Clock::duration waited);
  // Likewise for a collective that waits behind one which a stream has yet to reach.
  std::optional<Error> find_timeout_in_queue(Clock::time_point now, Clock::duration waited);
  // Both append the ranks that block the collective, or the transfers with `peer`.
  void find_blocking_peers(Clock::time_point now, std::vector<BlockingPeer>& found);
  void find_blocking_peers(Clock::time_point now, const PointToPoint& p2p, int peer,
                           std::vector<BlockingPeer>& found);

  // Whether the calls are still stalled there. Advance them first, since more may have arrived.
  bool is_still_at(const StallPoint& point, const PointToPoint* p2p) const;

 private:
  // When a teardown notice was first seen by calls that stood at `steps`.
  struct FirstSeen {
    std::uint64_t steps;
    Teardown notice;
    Clock::time_point time;
  };

  StallPoint collective_point() const;
  std::optional<StallReport> inspect_collective(Clock::time_point now);
  std::optional<StallReport> inspect_transfers(Clock::time_point now, PointToPoint& p2p, int peer);
  std::optional<Error> check_timeout(std::optional<PointToPoint::Pending> transfer, int awaited,
                                     Clock::duration stall);
  void probe_all();
  void observe(Clock::time_point now, int rank, const StallPoint& point,
               std::vector<BlockingPeer>& found);

  GroupTransport& transport_;
  const CollectiveRunner& runner_;
  Seconds timeout_;
  StallTimer stall_;
  std::map<std::pair<int, int>, FirstSeen> first_seen_;  // By `StallPoint::peer` and rank.
};

}  // namespace shoal::detail
