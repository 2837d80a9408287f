// Helpers for `shoal::Event`, on which the streams of both back ends are built.
#pragma once

#include <exception>

#include "shoal/error.hpp"
#include "shoal/stream.hpp"
#include "support/clock.hpp"

namespace shoal::ascend {

// Fails the streams that have waited too long for an ACL event to be recorded. In acl/event.cpp.
void expire_event_waits();

// As `Event::wait_for`. Calls time out by themselves, but waits for unrecorded events have no
// thread to time them, so whoever blocks on a stream must do that.
inline bool wait_with_timeouts(const Event& event, Seconds limit = Seconds::max()) {
  constexpr Seconds period{0.25};
  for (; limit > period; limit -= period) {
    if (event.wait_for(period)) return true;
    expire_event_waits();
  }
  return event.wait_for(limit);
}

// Whether the work before the event ends within `limit`, with or without an error.
inline bool has_ended(const Event& event, Seconds limit = Seconds(0)) {
  try {
    return wait_with_timeouts(event, limit);
  } catch (const Error&) {
    return true;
  }
}

// An event that has been reached, and has failed unless `error` is null.
inline Event event_with(const std::exception_ptr& error) {
  if (!error) return {};
  const Stream failed;
  failed.then([&] { std::rethrow_exception(error); });
  return failed.record();
}

}  // namespace shoal::ascend
