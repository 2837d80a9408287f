#pragma once

#include "backend.hpp"

namespace shoal::ascend {

// Fails the streams that have waited too long for an event to be recorded.
void expire_event_waits();

// As `wait_for`. Calls have their own timeouts, and this applies those of the waits for events.
template <class Waitable>
bool wait_in_turns(Waitable& waitable, Seconds limit) {
  constexpr Seconds turn{0.25};
  for (; limit > turn; limit -= turn) {
    if (waitable.wait_for(turn)) return true;
    expire_event_waits();
  }
  return waitable.wait_for(limit);
}

}  // namespace shoal::ascend
