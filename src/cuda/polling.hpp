// Polling, for what sends no notification: a GPU's progress, and words that other processes write.
#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <optional>

#include "base/process.hpp"
#include "support/clock.hpp"

namespace shoal::detail::gpu {

// The pause before the next poll. It lengthens a wait by no more than a sixteenth.
inline Seconds pause_after(Seconds waited) { return std::min(waited / 16, Seconds(0.002)); }

// Blocks until `condition` holds. Calls `check_interrupt`, and so may throw anything.
void poll_interruptibly(const std::function<bool()>& condition);
// Whether `condition` holds within `limit`.
bool poll_for(Seconds limit, const std::function<bool()>& condition);

// A thread that calls a function again and again. It starts at the first `wake`.
class PollingThread {
 public:
  // Returns the pause before its next call, or nothing to sleep until `wake`. It may destroy this
  // object.
  using Poll = std::function<std::optional<Seconds>()>;

  PollingThread(const char* name, Poll poll);
  PollingThread(const PollingThread&) = delete;
  PollingThread& operator=(const PollingThread&) = delete;
  ~PollingThread() { stop(); }

  // Any thread may call it. Throws if the thread cannot start.
  void wake();
  // Stops the thread for good. Waits for a poll that is under way on another thread.
  void stop();

 private:
  struct State;
  static void run(State& state);

  const ForkCheck fork_;
  const std::shared_ptr<State> state_;
};

}  // namespace shoal::detail::gpu
