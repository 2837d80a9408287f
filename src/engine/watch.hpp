#pragma once

#include <cstdint>
#include <optional>

#include "base/settings.hpp"
#include "engine/operation.hpp"
#include "engine/stall.hpp"
#include "engine/transfers.hpp"

namespace shoal::detail {

// Notices that a group's calls have stalled for good, or for too long. The collective and the
// transfers with each peer are watched apart, so that traffic elsewhere hides nothing.
class Watch {
 public:
  struct Alarm {
    Error error;
    int peer;  // Of the stalled transfers, or `any_source`. `nobody` for the collective.
    std::uint64_t steps;
    int waits_for = nobody;
  };

  Watch(Mailbox& mailbox, const Operation& operation, Seconds timeout)
      : mailbox_(mailbox), operation_(operation), timeout_(timeout) {}
  void set_timeout(Seconds timeout) { timeout_ = timeout; }

  // Also tells the post who we wait for. `transfers` may be null.
  std::optional<Alarm> inspect(Clock::time_point now, Transfers* transfers);
  // What a peer sent before it went may have arrived since. So advance, and then ask this.
  bool still_holds(const Alarm& alarm, const Transfers* transfers) const;

 private:
  std::optional<Error> examine(std::optional<Transfers::Pending> transfer, int awaited,
                               Clock::duration stall);
  std::uint64_t collective_steps() const;
  std::optional<Alarm> inspect_collective(Clock::time_point now);
  std::optional<Alarm> inspect_transfers(Clock::time_point now, Transfers& transfers, int peer);

  Mailbox& mailbox_;
  const Operation& operation_;
  Seconds timeout_;
  Stall stall_;
};

}  // namespace shoal::detail
