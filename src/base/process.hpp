// What belongs to the process and not to a rank: its identity across fork, and its exit.
#pragma once

#include <pthread.h>

#include <atomic>
#include <cstdint>
#include <span>

namespace shoal::detail {

void fill_random(std::span<std::byte> bytes);

// Random, so that it is unique across PID namespaces. A forked child gets another.
std::uint64_t process_id();

// Tells `shoal run`, if that started this process, not to take the failure that will follow for the
// job's first. Never waits.
void tell_launcher_of_lost_peer();

// Remembers the process that made it, and tells cheaply whether this is a forked child.
class ForkCheck {
 public:
  ForkCheck();
  bool forked() const { return current_->load(std::memory_order_relaxed) != made_in_; }

 private:
  const std::atomic<std::uint64_t>* current_;
  std::uint64_t made_in_;
};

// Puts off the cancellation of this thread, which cannot unwind from a destructor or under a token.
class NoCancellation {
 public:
  NoCancellation() { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &before_); }
  NoCancellation(const NoCancellation&) = delete;
  NoCancellation& operator=(const NoCancellation&) = delete;
  ~NoCancellation() { pthread_setcancelstate(before_, nullptr); }

 private:
  int before_ = 0;
};

// Sets a flag if the process exits normally during this object's life.
class ExitFlag {
 public:
  explicit ExitFlag(std::atomic<bool>& flag);
  ExitFlag(const ExitFlag&) = delete;
  ExitFlag& operator=(const ExitFlag&) = delete;
  ~ExitFlag();

 private:
  std::atomic<bool>* flag_;
};

}  // namespace shoal::detail
