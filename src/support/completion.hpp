// The end of one piece of asynchronous work: whether it has come, its error, and its callbacks.
#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <utility>
#include <vector>

#include "support/clock.hpp"

namespace shoal {
inline namespace support {

// Work ends in two steps, so that its owner can end it under a lock and run the callbacks outside:
// first `set_done`, which takes no lock, and then `notify`. One thread at a time may call those and
// `set_error`. Any thread may call the rest.
class Completion {
 public:
  using Callback = std::function<void(std::exception_ptr)>;

  bool done() const { return done_.load(std::memory_order_acquire); }
  // Null on success. Until the work is done, only the thread that may set it may read it.
  const std::exception_ptr& error() const { return error_; }
  void throw_if_failed() const {
    if (error_) std::rethrow_exception(error_);
  }

  // False if the work is done already. Then the callback is not kept, and is the caller's to run.
  bool add_callback(const Callback& callback) {
    const std::lock_guard lock(mutex_);
    // `notify` takes the mutex after `set_done`, and so finds what is added here.
    if (done()) return false;
    has_callback_.store(true, std::memory_order_relaxed);
    if (first_callback_) {
      other_callbacks_.push_back(callback);
    } else {
      first_callback_ = callback;
    }
    return true;
  }
  bool has_callback() const { return has_callback_.load(std::memory_order_relaxed); }

  // Sleeps until `notify` or the deadline, and returns whether the work is done.
  bool wait_until(Clock::time_point deadline) const {
    std::unique_lock lock(mutex_);
    return notified_.wait_until(lock, deadline, [&] { return done(); });
  }

  void set_error(std::exception_ptr error) { error_ = std::move(error); }
  // A thread that polls `done` may destroy this object at once, unless the caller shares it.
  void set_done() { done_.store(true, std::memory_order_release); }
  // Wakes the waiters, and calls `run(callback, error)` for each callback in order, with no lock.
  template <class Run>
  void notify(const Run& run) {
    std::unique_lock lock(mutex_);
    const Callback first = std::exchange(first_callback_, nullptr);
    const std::vector<Callback> others = std::exchange(other_callbacks_, {});
    lock.unlock();
    notified_.notify_all();
    if (first) run(first, error_);
    for (const Callback& callback : others) run(callback, error_);
  }

  // Makes it stand for new work, once no other thread holds it.
  void reset() {
    done_.store(false, std::memory_order_relaxed);
    has_callback_.store(false, std::memory_order_relaxed);
    error_ = nullptr;
  }

 private:
  std::atomic<bool> done_{false};
  std::atomic<bool> has_callback_{false};
  std::exception_ptr error_;
  mutable std::mutex mutex_;
  mutable std::condition_variable notified_;
  Callback first_callback_;  // Kept apart, so that work with one callback allocates nothing.
  std::vector<Callback> other_callbacks_;
};

}  // namespace support
}  // namespace shoal
