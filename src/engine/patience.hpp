#pragma once

#include <sched.h>

#include <atomic>

#include "base/doorbell.hpp"
#include "transport/shm/mailbox.hpp"

namespace shoal::detail {

// How long a thread may keep a group's token. It is counted and not timed, to spare the clock.
struct Allowance {
  int polls;   // For each thing awaited.
  int yields;  // After the polls.
  int passes;  // In all.
};

class Patience {
 public:
  Patience(Allowance allowance, Mailbox& mailbox, const std::atomic<int>& contenders)
      : allowance_(allowance), mailbox_(mailbox), contenders_(contenders) {}

  // Pauses before another look, or says that it is time to give up the token.
  bool wait() {
    if (++waits_ <= allowance_.polls) {
      // Not at once: the fence would hold up our first look until our own stores had landed.
      if (waits_ == polls_before_waking) mailbox_.wake_peers();
      relax_cpu();
      return true;
    }
    if (waits_ > allowance_.polls + allowance_.yields || contended()) return false;
    mailbox_.wake_peers();
    sched_yield();
    return true;
  }
  void moved() { waits_ = 0; }
  void stop_waiting() { allowance_.polls = allowance_.yields = 0; }
  bool allows_another_pass() { return --allowance_.passes > 0 && !contended(); }

 private:
  static constexpr int polls_before_waking = 32;
  bool contended() const { return contenders_.load(std::memory_order_relaxed) != 0; }

  Allowance allowance_;
  int waits_ = 0;
  Mailbox& mailbox_;
  const std::atomic<int>& contenders_;
};

}  // namespace shoal::detail
