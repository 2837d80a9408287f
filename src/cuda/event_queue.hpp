// Resumes calls whose streams have copied their inputs to the host. Waiting for that in a callback
// would hold up the engine, and a caller of `after` for as long as its stream is busy.
#pragma once

#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <optional>

#include "cuda/polling.hpp"
#include "cuda/site.hpp"

namespace shoal::detail::gpu {

// Callbacks run in the order of adding, since that is how transfers between hosts are matched.
// Any thread may use it.
class EventQueue {
 public:
  using Resume = std::function<void(std::exception_ptr)>;

  explicit EventQueue(Site& site);

  // Whether a callback that was added now could run at once.
  bool is_due(const SharedEvent& event);
  // Runs `resume` once the event has passed, or the communicator has failed.
  void add(const SharedEvent& event, const Resume& resume);
  void stop() { thread_.stop(); }

 private:
  struct Item {
    SharedEvent event;
    Resume resume;
    Clock::time_point added;
  };
  bool is_over(const SharedEvent& event);
  std::optional<Seconds> poll();

  Site& site_;
  std::mutex mutex_;
  std::deque<Item> items_;  // The first stays until its callback has returned.
  PollingThread thread_;
};

}  // namespace shoal::detail::gpu
