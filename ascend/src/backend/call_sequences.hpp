// Keeps a communicator's calls in the order in which they were made, even on different streams.
#pragma once

#include <algorithm>
#include <functional>
#include <mutex>
#include <span>
#include <vector>

#include "backend/backend.hpp"

namespace shoal::ascend {

// Ranks match calls by their order within a sequence. The collectives are one sequence, and so are
// the sends to each peer, and the receives from each. Any thread may use it.
class CallSequences {
 public:
  explicit CallSequences(int ranks) : last_(1 + 2 * ranks) {}

  // Runs `add_calls`, which adds `calls` to `queue`, behind their predecessors on other queues.
  template <class AddCalls>
  void add(std::span<const Call> calls, DeviceQueue& queue, const AddCalls& add_calls) {
    const std::lock_guard lock(mutex_);
    for (const Call& call : calls) {
      const LastCall& last = last_[sequence_of(call)];
      if (last.queue != queue.id) queue.wait(last.end);
    }
    add_calls();
    for (const Call& call : calls) last_[sequence_of(call)] = {queue.stream.record(), queue.id};
  }

  Event predecessor_of(const Call& call) {
    const std::lock_guard lock(mutex_);
    return last_[sequence_of(call)].end;
  }

  // Whether all calls succeed within `limit`. With no limit, `while_waiting` is called now and
  // then once only collectives are left.
  bool wait(Seconds limit, const std::function<void()>& while_waiting = nullptr) {
    const Clock::time_point start = Clock::now();
    std::unique_lock lock(mutex_);
    const std::vector<LastCall> all = last_;
    lock.unlock();
    const auto ends = [&](const LastCall& each) {
      return wait_with_timeouts(each.end, limit - (Clock::now() - start));
    };
    try {
      if (!std::all_of(all.begin() + 1, all.end(), ends)) return false;
      while (while_waiting && limit >= Seconds::max() && !all[0].end.wait_for(Seconds(0.025))) {
        expire_event_waits();
        while_waiting();
      }
      return ends(all[0]);
    } catch (const Error&) {
      return false;
    }
  }

 private:
  struct LastCall {
    Event end;
    std::uint64_t queue = 0;
  };
  static int sequence_of(const Call& call) {
    if (call.collective == Collective::send) return 1 + 2 * call.peer;
    return call.collective == Collective::recv ? 2 + 2 * call.peer : 0;
  }

  std::mutex mutex_;
  std::vector<LastCall> last_;
};

}  // namespace shoal::ascend
