// A rank's clean exit: it tells every remote rank, and sees that what it sent arrives.
#pragma once

#include <list>
#include <span>
#include <vector>

#include "transport/net/switchboard.hpp"

namespace shoal::detail {

class Departure {
 public:
  // `timeout` bounds the wait for a live peer that takes in nothing, as a stopped one.
  Departure(Switchboard& switchboard, std::span<const int> peers, Seconds timeout);

  // Never waits. False once there is nothing more to wait for.
  bool advance();

 private:
  struct Farewell : Line {
    Clock::time_point deadline;
  };

  bool advance_farewells(Clock::time_point now);

  Switchboard& switchboard_;
  Seconds timeout_;
  std::vector<int> untold_;
  std::list<Farewell> farewells_;
  Clock::time_point last_told_ = Clock::now();
  Clock::time_point last_progress_ = last_told_;
  Clock::time_point next_pulse_ = last_told_;
  Switchboard::Undelivered least_{UINT64_MAX, UINT64_MAX};
};

}  // namespace shoal::detail
