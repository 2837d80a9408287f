// Times a rank's waits in one group, and publishes them in its control block. It reads no clock:
// the times come from waiters that have given up spinning, and so read one anyway.
#pragma once

#include <cstdint>

#include "support/clock.hpp"
#include "transport/shm/control_block.hpp"

namespace shoal::detail {

// A stall is a time in which a call takes no step. Used under the group's lock.
class WaitTimer {
 public:
  // A waiter has yielded its core for so long. `is_first` if the stall began with this yield.
  void note_yield(ControlBlock& block, int peer, Clock::duration length, bool is_first);
  // These two surround an attempt to advance the calls. `steps` changes whenever those progress,
  // and `peer` is whom they now wait for, which may be `any_source` or `no_peer`.
  void before_poll(ControlBlock& block, Clock::time_point now, std::uint64_t steps);
  void after_poll(ControlBlock& block, std::uint64_t steps, int peer);
  // A thread that is blocked on one of the group's collectives calls this every 25 ms.
  void note_blocked_thread(Clock::time_point now) { blocked_at_ = now; }

 private:
  void follow_call(const ControlBlock& block);
  void add(ControlBlock& block, int peer, Clock::duration length);
  void publish(ControlBlock& block) const;

  std::uint64_t call_ = 0;  // The collective of the next two, or 0 for sends and receives.
  Clock::duration elapsed_{};
  Clock::duration longest_stall_{};
  Clock::duration stall_{};

  Clock::time_point polled_at_;
  Clock::time_point blocked_at_;
  std::uint64_t steps_ = 0;
  int peer_ = no_peer;        // Unless the last poll found the calls stalled.
  bool has_yielded_ = false;  // Since the last poll.
};

}  // namespace shoal::detail
