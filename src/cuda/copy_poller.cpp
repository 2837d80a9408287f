#include "cuda/copy_poller.hpp"

#include <utility>

#include "engine/progress/callbacks.hpp"

namespace shoal::detail::gpu {

CopyPoller::CopyPoller(CommResources& comm)
    : comm_(comm), thread_("shoal-copies", [this] { return poll(); }) {}

bool CopyPoller::is_over(const SharedEvent& event) {
  return gpu::is_over(comm_.device, event.get()) || comm_.error() != nullptr;
}

bool CopyPoller::is_due(const SharedEvent& event) {
  if (const std::lock_guard lock(mutex_); !pending_.empty()) return false;
  return is_over(event);
}

void CopyPoller::add(const SharedEvent& event, const Resume& resume) {
  try {
    const std::lock_guard lock(mutex_);
    thread_.wake();
    pending_.push_back({event, resume, Clock::now()});
  } catch (const Error& error) {
    resume(comm_.fail(error));
  }
}

std::optional<Seconds> CopyPoller::poll() {
  std::unique_lock lock(mutex_);
  if (pending_.empty()) return std::nullopt;
  PendingCopy& first = pending_.front();
  lock.unlock();
  if (!is_over(first.event)) return pause_after(Clock::now() - first.added);
  // `resume` is also destroyed inside the callback. It may hold the last copy of the communicator,
  // which then closes on another thread, as closing joins this one.
  run_completion([&](const std::exception_ptr& none) { std::exchange(first.resume, {})(none); },
                 nullptr);
  lock.lock();
  pending_.pop_front();
  return Seconds(0);
}

}  // namespace shoal::detail::gpu
