// Notices that a group's calls have stalled for good, or for too long.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "base/settings.hpp"
#include "engine/operation.hpp"
#include "engine/stall.hpp"
#include "engine/transfers.hpp"

namespace shoal::detail {

// The collective and the transfers with each peer are watched apart, so that traffic elsewhere
// hides nothing. A `Transfers` argument may be null.
class Watch {
 public:
  // Which calls stand still, and at which step.
  struct Position {
    int peer;  // Of the transfers, or `any_source`. `nobody` for the collective.
    std::uint64_t steps;
    int waits_for = nobody;
  };
  struct Alarm {
    Error error;
    Position position;
  };
  // A rank that the calls wait for has shown this notice for a while, and is not working on them.
  struct Obstacle {
    int rank;
    Teardown notice;
    Position position;
  };

  Watch(Mailbox& mailbox, const Operation& operation, Seconds timeout)
      : mailbox_(mailbox), operation_(operation), timeout_(timeout) {}
  void set_timeout(Seconds timeout) { timeout_ = timeout; }

  // Finds faults, and the timeout of a collective. Also tells the post who we wait for.
  std::optional<Alarm> inspect(Clock::time_point now, Transfers* transfers);
  // A transfer may stay open for ever. It times out only once a thread has `waited` for so long.
  std::optional<Alarm> find_timeout(Clock::time_point now, Transfers& transfers,
                                    Transfers::Pending transfer, Clock::duration waited);
  // Likewise for a collective that waits behind one which a stream has yet to reach.
  std::optional<Error> find_timeout_in_queue(Clock::time_point now, Clock::duration waited);
  // Both append what holds up the collective, or the transfers with that peer.
  void find_obstacles(Clock::time_point now, std::vector<Obstacle>& found);
  void find_obstacles(Clock::time_point now, const Transfers& transfers, int peer,
                      std::vector<Obstacle>& found);

  // What a peer sent before it went may have arrived since. So advance, and then ask this.
  bool stands_at(const Position& position, const Transfers* transfers) const;

 private:
  // When a notice was first seen by calls that stood at `steps`.
  struct Sighting {
    std::uint64_t steps;
    Teardown notice;
    Clock::time_point time;
  };

  Position collective_position() const;
  std::optional<Alarm> inspect_collective(Clock::time_point now);
  std::optional<Alarm> inspect_transfers(Clock::time_point now, Transfers& transfers, int peer);
  std::optional<Error> check_timeout(std::optional<Transfers::Pending> transfer, int awaited,
                                     Clock::duration stall);
  void ask_all();
  void observe(Clock::time_point now, int rank, const Position& position,
               std::vector<Obstacle>& found);

  Mailbox& mailbox_;
  const Operation& operation_;
  Seconds timeout_;
  Stall stall_;
  std::map<std::pair<int, int>, Sighting> sightings_;  // By the position's peer, and the rank.
};

}  // namespace shoal::detail
