// Resumes calls once their streams have copied the inputs to the host. It has a thread, since
// to wait for a busy stream would block the CPU engine, or the caller of an asynchronous call.
#pragma once

#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <optional>

#include "cuda/comm_resources.hpp"
#include "cuda/polling.hpp"

namespace shoal::detail::gpu {

// Callbacks run in the order of adding, since that is how transfers between hosts are matched.
// Any thread may use it.
class CopyPoller {
 public:
  using Resume = std::function<void(std::exception_ptr)>;

  explicit CopyPoller(CommResources& comm);

  // Whether a callback that was added now could run at once.
  bool is_due(const SharedEvent& event);
  // Runs `resume` once the event has passed, or the communicator has failed.
  void add(const SharedEvent& event, const Resume& resume);
  void stop() { thread_.stop(); }

 private:
  struct PendingCopy {
    SharedEvent event;
    Resume resume;
    Clock::time_point added;
  };
  bool is_over(const SharedEvent& event);
  std::optional<Seconds> poll();

  CommResources& comm_;
  std::mutex mutex_;
  std::deque<PendingCopy> pending_;  // The first stays until its callback has returned.
  PollingThread thread_;
};

}  // namespace shoal::detail::gpu
