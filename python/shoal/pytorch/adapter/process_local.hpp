// Singletons for state that threads share.
#pragma once

#include <pthread.h>

namespace shoal::pytorch {

// The object is never destroyed, since threads may use it until the process ends. A forked child
// has none of those threads, so it gets a new one.
template <class State>
State& process_local() {
  static State* current = [] {
    pthread_atfork(nullptr, nullptr, [] { current = new State; });
    return new State;
  }();
  return *current;
}

}  // namespace shoal::pytorch
