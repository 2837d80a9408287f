#include "cuda/event_queue.hpp"

#include <utility>

#include "engine/progress/callbacks.hpp"

namespace shoal::detail::gpu {

EventQueue::EventQueue(Site& site)
    : site_(site), thread_("shoal-copies", [this] { return poll(); }) {}

bool EventQueue::is_over(const SharedEvent& event) {
  return gpu::is_over(site_.device, event.get()) || site_.error() != nullptr;
}

bool EventQueue::is_due(const SharedEvent& event) {
  if (const std::lock_guard lock(mutex_); !items_.empty()) return false;
  return is_over(event);
}

void EventQueue::add(const SharedEvent& event, const Resume& resume) {
  try {
    const std::lock_guard lock(mutex_);
    thread_.wake();
    items_.push_back({event, resume, Clock::now()});
  } catch (const Error& error) {
    resume(site_.fail(error));
  }
}

std::optional<Seconds> EventQueue::poll() {
  std::unique_lock lock(mutex_);
  if (items_.empty()) return std::nullopt;
  Item& first = items_.front();
  lock.unlock();
  if (!is_over(first.event)) return pause_after(Clock::now() - first.added);
  // It is also destroyed as a callback: it may hold the last copy of the communicator, which then
  // closes on another thread, and waits for this one.
  run_completion([&](const std::exception_ptr& none) { std::exchange(first.resume, {})(none); },
                 nullptr);
  lock.lock();
  items_.pop_front();
  return Seconds(0);
}

}  // namespace shoal::detail::gpu
