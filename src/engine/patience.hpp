#pragma once

#include "base/processor.hpp"
#include "engine/courtesy.hpp"
#include "engine/token.hpp"
#include "transport/mailbox.hpp"

namespace shoal::detail {

// How long a thread may keep a group's token. It is counted and not timed, to spare the clock.
struct Allowance {
  int polls;             // For each thing awaited.
  int yields;            // After the polls.
  int passes;            // In all.
  bool computes = true;  // The tiles of a fused product, which take milliseconds.
};

class Patience {
 public:
  Patience(Allowance allowance, Mailbox& mailbox, const Token& token, Courtesy& courtesy)
      : allowance_(allowance), mailbox_(mailbox), token_(token), courtesy_(courtesy) {}

  // Pauses before another look, or says that it is time to give up the token.
  bool wait() {
    if (++waits_ <= allowance_.polls) {
      // Not at once: the fence would hold up our first look until our own stores had landed.
      if (waits_ == polls_before_waking) mailbox_.wake_peers();
      relax_cpu();
      return true;
    }
    if (waits_ > allowance_.polls + allowance_.yields || token_.is_contended()) return false;
    mailbox_.wake_peers();
    return courtesy_.yield();
  }
  Patience for_one_pass() const { return {{0, 0, 1}, mailbox_, token_, courtesy_}; }
  // A tile counts as many passes, so that whoever drives several groups soon moves on.
  bool allows_a_tile() {
    if (allowance_.computes) allowance_.passes -= 64;
    return allowance_.computes;
  }
  void moved() { waits_ = 0; }
  void stop_waiting() { allowance_.polls = allowance_.yields = 0; }
  bool allows_another_pass() { return --allowance_.passes > 0 && !token_.is_contended(); }

 private:
  static constexpr int polls_before_waking = 32;

  Allowance allowance_;
  int waits_ = 0;
  Mailbox& mailbox_;
  const Token& token_;
  Courtesy& courtesy_;
};

}  // namespace shoal::detail
