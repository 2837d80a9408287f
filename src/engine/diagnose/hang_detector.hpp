// Notices that a group's calls have stalled for good, or for too long.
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

// The collective and the transfers with each peer are watched apart, so that traffic elsewhere
// hides nothing. A `PointToPoint` argument may be null.
class HangDetector {
 public:
  // Which calls stand still, and at which step.
  struct Position {
    int peer;  // Of the transfers, or `any_source`. `no_peer` for the collective.
    std::uint64_t steps;
    int waits_for = no_peer;
  };
  struct StallReport {
    Error error;
    Position position;
  };
  // A rank that the calls wait for has shown this notice for a while, and is not working on them.
  struct Obstacle {
    int rank;
    Teardown notice;
    Position position;
  };

  HangDetector(GroupTransport& transport, const CollectiveRunner& runner, Seconds timeout)
      : transport_(transport), runner_(runner), timeout_(timeout) {}
  void set_timeout(Seconds timeout) { timeout_ = timeout; }

  // Finds faults, and the timeout of a collective. Also tells the post who we wait for.
  std::optional<StallReport> inspect(Clock::time_point now, PointToPoint* p2p);
  // A transfer may stay open for ever. It times out only once a thread has `waited` for so long.
  std::optional<StallReport> find_timeout(Clock::time_point now, PointToPoint& p2p,
                                          PointToPoint::Pending transfer, Clock::duration waited);
  // Likewise for a collective that waits behind one which a stream has yet to reach.
  std::optional<Error> find_timeout_in_queue(Clock::time_point now, Clock::duration waited);
  // Both append what holds up the collective, or the transfers with that peer.
  void find_obstacles(Clock::time_point now, std::vector<Obstacle>& found);
  void find_obstacles(Clock::time_point now, const PointToPoint& p2p, int peer,
                      std::vector<Obstacle>& found);

  // What a peer sent before it went may have arrived since. So advance, and then ask this.
  bool stands_at(const Position& position, const PointToPoint* p2p) const;

 private:
  // When a notice was first seen by calls that stood at `steps`.
  struct Sighting {
    std::uint64_t steps;
    Teardown notice;
    Clock::time_point time;
  };

  Position collective_position() const;
  std::optional<StallReport> inspect_collective(Clock::time_point now);
  std::optional<StallReport> inspect_transfers(Clock::time_point now, PointToPoint& p2p, int peer);
  std::optional<Error> check_timeout(std::optional<PointToPoint::Pending> transfer, int awaited,
                                     Clock::duration stall);
  void ask_all();
  void observe(Clock::time_point now, int rank, const Position& position,
               std::vector<Obstacle>& found);

  GroupTransport& transport_;
  const CollectiveRunner& runner_;
  Seconds timeout_;
  StallTimer stall_;
  std::map<std::pair<int, int>, Sighting> sightings_;  // By the position's peer, and the rank.
};

}  // namespace shoal::detail
