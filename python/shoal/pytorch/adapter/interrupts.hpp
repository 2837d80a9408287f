// Python's signals and Python's exit, for threads that are blocked in the adapter.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>

#include "accelerator.hpp"
#include "shoal/error.hpp"

namespace shoal::pytorch {

using Clock = std::chrono::steady_clock;

// The only thread on which Python runs signal handlers.
bool is_main_thread();

// A blocked thread runs this every 25 ms. On the main thread it runs Python's signal handlers, and
// throws what they raise. It also ends the waits of callbacks that would hold up Python's exit.
void check_interrupts();

// Fails the calls of a thread whose wait was interrupted, and tells the peers.
void interrupt(const Carrier& carrier);

// Runs `wait`, and interrupts `carrier` if a signal handler raises meanwhile.
template <class Wait>
auto interrupting(const Carrier& carrier, const Wait& wait) {
  try {
    return wait();
  } catch (const Error&) {
    throw;
  } catch (const std::exception&) {
    interrupt(carrier);
    throw;
  }
}

// For when all of Python's exit handlers have run, on the thread that ran them, without the GIL.
void prepare_for_exit();

// A flag that is set once. Any thread may use it.
class Event {
 public:
  void set();
  bool is_set() const { return is_set_; }
  // Whether it is set by `deadline`. Throws what `check_interrupts` does.
  bool wait_until(Clock::time_point deadline);

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<bool> is_set_ = false;
};

}  // namespace shoal::pytorch
