#include "transport/wait_timer.hpp"

#include <algorithm>

namespace shoal::detail {
namespace {

// Long enough that a thread which has lost its core for a while still counts as blocked.
constexpr std::chrono::milliseconds blocked_thread_memory(500);

std::uint32_t saturated_us(Clock::duration length) {
  return static_cast<std::uint32_t>(
      std::min<std::int64_t>(length / std::chrono::microseconds(1), UINT32_MAX));
}

std::uint64_t current_call(const ControlBlock& block) {
  return block.call_log.in_call() ? block.call_log.started() : 0;
}

}  // namespace

void WaitTimer::follow_call(const ControlBlock& block) {
  if (call_ == current_call(block)) return;
  call_ = current_call(block);
  elapsed_ = longest_stall_ = stall_ = {};
}

void WaitTimer::add(ControlBlock& block, int peer, Clock::duration length) {
  if (peer >= 0) add_to(block.members()[peer].waited_ns, length / std::chrono::nanoseconds(1));
  stall_ += length;
  elapsed_ += length;
  longest_stall_ = std::max(longest_stall_, stall_);
}

void WaitTimer::publish(ControlBlock& block) const {
  block.stall_us.store(stall_ / std::chrono::microseconds(1), std::memory_order_relaxed);
  if (call_ != 0) block.wait_log.set(call_, saturated_us(elapsed_), saturated_us(longest_stall_));
}

void WaitTimer::note_yield(ControlBlock& block, int peer, Clock::duration length, bool is_first) {
  follow_call(block);
  if (is_first) stall_ = {};
  add(block, peer, length);
  publish(block);
  // The last poll's time says nothing about this call.
  polled_at_ = {};
  has_yielded_ = true;
}

void WaitTimer::before_poll(ControlBlock& block, Clock::time_point now, std::uint64_t steps) {
  // Another thread may have polled since `now` was read.
  now = std::max(now, polled_at_);
  if (call_ == current_call(block) && polled_at_ != Clock::time_point()) {
    if (steps == steps_ && peer_ != no_peer) {
      add(block, peer_, now - polled_at_);
    } else {
      elapsed_ += now - polled_at_;
      stall_ = {};
    }
    publish(block);
  } else if (!has_yielded_) {
    stall_ = {};
  }
  has_yielded_ = false;
  polled_at_ = now;
  steps_ = steps;
}

void WaitTimer::after_poll(ControlBlock& block, std::uint64_t steps, int peer) {
  peer_ = steps == steps_ ? peer : no_peer;
  steps_ = steps;
  if (peer_ == no_peer) {
    stall_ = {};
    block.stall_us.store(0, std::memory_order_relaxed);
    return;
  }
  follow_call(block);
  publish(block);
  block.waits_for.store(peer, std::memory_order_relaxed);
  block.waits_in.store(call_, std::memory_order_release);
  block.has_blocked_thread.store(polled_at_ < blocked_at_ + blocked_thread_memory,
                                 std::memory_order_relaxed);
}

}  // namespace shoal::detail
