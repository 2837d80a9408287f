// Gives a thread that makes blocking calls a place in the order of a group's collectives.
#pragma once

#include <chrono>
#include <memory>

#include "sequencer.hpp"
#include "support/clock.hpp"

namespace shoal::pytorch::sequencer {

// From when it is granted until it is destroyed, the group's later collectives queue.
class OrderedLock {
 public:
  OrderedLock(const char* name, GroupId group, Communicators comms,
              std::chrono::milliseconds timeout, bool is_shutdown = false);
  OrderedLock(const OrderedLock&) = delete;
  OrderedLock& operator=(const OrderedLock&) = delete;
  ~OrderedLock();

  // Returns whether it is granted by `deadline`. Throws if it never will be.
  bool wait_until(Clock::time_point deadline) const;

 private:
  struct Grant;
  const GroupId group_;
  const Communicators comms_;
  const std::shared_ptr<Grant> grant_;
};

}  // namespace shoal::pytorch::sequencer
