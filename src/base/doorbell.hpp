// A futex-based event count, with which threads or processes sleep until another publishes work.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>

namespace shoal::detail {

// It may live in shared memory. Ringing makes no system call while nobody sleeps.
//
//   sleeper: ticket = arm(); look for work; if there is none, sleep(ticket)
//   waker:   publish work; full fence; ring()
//
// With a full fence on each side, the sleeper sees the work or the waker sees the sleeper.
// tests/model checks this under weak memory ordering.
class Doorbell {
 public:
  std::uint32_t arm() {
    const std::uint32_t ticket = word_.fetch_or(armed, std::memory_order_acquire) | armed;
    std::atomic_thread_fence(std::memory_order_seq_cst);
    return ticket;
  }
  // Returns once it has been rung since `arm`, after `limit`, or spuriously.
  void sleep(std::uint32_t ticket, std::chrono::nanoseconds limit);

  void ring() {
    const std::uint32_t word = word_.load(std::memory_order_relaxed);
    if ((word & armed) != 0) wake(word);
  }
  void fence_and_ring() {
    std::atomic_thread_fence(std::memory_order_seq_cst);
    ring();
  }

 private:
  static constexpr std::uint32_t armed = 1;
  void wake(std::uint32_t word);

  // Bit 0 is `armed`. Adding one to an armed word both disarms it and invalidates its tickets.
  std::atomic<std::uint32_t> word_{0};
};

}  // namespace shoal::detail
