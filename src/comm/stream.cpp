// The public `Stream` and `Event`, which are thin wrappers of `StreamQueue`.
#include "shoal/stream.hpp"

#include "base/fail.hpp"
#include "comm/stream_queue.hpp"

namespace shoal {

using detail::StreamQueue;

Stream::Stream() : queue_(std::make_shared<StreamQueue>()) {}

StreamCalls Stream::on(Communicator communicator) const { return {*this, std::move(communicator)}; }

// These copy the pointer, since a function that the queue runs may destroy this stream.
void Stream::then(std::function<void()> function) const {
  if (function) std::shared_ptr(queue_)->add({.function = std::move(function)});
}

void Stream::wait(const Event& event) const {
  if (event.queue_) std::shared_ptr(queue_)->add({.awaited = event.queue_, .point = event.point_});
}

void Stream::abort() const { std::shared_ptr(queue_)->abort(); }

Event Stream::record() const {
  Event event;
  event.queue_ = queue_;
  event.point_ = queue_->last_added();
  return event;
}

Event Event::pending() {
  Event event;
  event.queue_ = std::make_shared<StreamQueue>(/*is_pending=*/true);
  event.point_ = 1;
  // The deleter runs when the event's last copy is destroyed, and fails it if it is still pending.
  event.promise_ = {nullptr, [queue = event.queue_](void* /*none*/) {
                      queue->resolve({.function = [] {
                        detail::fail(ErrorCode::aborted,
                                     "a pending event was destroyed before it was resolved.");
                      }});
                    }};
  return event;
}

void Event::resolve(const Event& other) const {
  if (queue_ && std::shared_ptr(queue_)->resolve({.awaited = other.queue_, .point = other.point_}))
    return;
  detail::fail(ErrorCode::invalid_argument, "resolve: the event is not pending.");
}

bool Event::test() const { return wait_for(Seconds(0)); }
void Event::wait() const { wait_for(Seconds::max()); }

bool Event::wait_for(std::chrono::duration<double> limit) const {
  return !queue_ || queue_->wait(point_, limit);
}

void StreamCalls::run(const Call& call) const { add({&call, 1}); }
void StreamCalls::run(const Batch& batch) const { add(batch.calls()); }

void StreamCalls::add(std::span<const Call> calls) const {
  const auto& comm = detail::CommImpl::of(communicator_);
  comm->check_process();
  stream_.queue_->add(comm, calls);
}

}  // namespace shoal
