// Streams and events on the host, modelled on CUDA's. A stream is an ordered queue of asynchronous
// calls, which may belong to different communicators.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <utility>

#include "shoal/call.hpp"
#include "shoal/communicator.hpp"
#include "shoal/export.hpp"

namespace shoal {

namespace detail {
class StreamQueue;
}

/// A point in a stream. Copies share it, and any thread may use them.
class SHOAL_API Event {
 public:
  /// An event that has already been reached.
  Event() = default;
  /// An event whose point `resolve` will give later. Streams may wait for it meanwhile. They fail
  /// if its last copy is destroyed before it is resolved.
  static Event pending();
  /// Makes a pending event complete when `other` does, with the same error. Throws if this event is
  /// not pending. Never waits for a peer. If streams now wait for each other in a cycle, they fail
  /// when a thread waits for them.
  void resolve(const Event& other) const;

  /// Whether all work before the event has ended. Never blocks. Throws the stream's error, if any.
  bool test() const;
  /// Blocks until `test` would return true or throw. No timeout covers a pending event.
  void wait() const;
  /// Like `wait`, but returns false after `limit`.
  bool wait_for(std::chrono::duration<double> limit) const;

 private:
  friend class Stream;
  std::shared_ptr<detail::StreamQueue> queue_;
  std::uint64_t point_ = 0;
  std::shared_ptr<void> promise_;
};

class StreamCalls;

/// Starts each item when the one before it has completed. Adding an item never waits for a peer. A
/// communicator's collectives run in the order in which they were issued, on streams or not.
///
/// After an error, the stream skips the items that follow, and reports that error from then on.
/// Skipping a call aborts its communicator, since the peers still expect that call.
///
/// Copies share the stream, and any thread may use them. Its work outlives the last copy.
class SHOAL_API Stream {
 public:
  Stream();

  /// `stream.on(world).all_reduce(in, out)` adds the call. Bad arguments throw at once, unless
  /// the ranks check them together.
  StreamCalls on(Communicator communicator) const;
  /// Adds a function, which runs on whichever thread reaches it: possibly this one, before `then`
  /// returns. Like a `Handle`'s callback, it may not block.
  void then(std::function<void()> function) const;
  /// Returns an event at the current end of the stream. It does not block.
  Event record() const;
  /// Holds back later items until `event` has been reached. It does not block the caller.
  void wait(const Event& event) const;
  /// Blocks until all that has been added has ended. Throws the stream's error, if any.
  void synchronize() const { record().wait(); }
  /// Fails the stream unless it is idle, even if no peer responds. It aborts the communicators of
  /// its unfinished calls, and stops waiting for events.
  void abort() const;

 private:
  friend class StreamCalls;
  std::shared_ptr<detail::StreamQueue> queue_;
};

/// A communicator's calls in the form that adds them to a stream. They never wait for a peer, and
/// any thread may make them. Buffers must live until the stream has passed the call.
class SHOAL_API StreamCalls : public Calls<StreamCalls> {
 public:
  void run(const Call& call) const;
  void run(const Batch& batch) const;

 private:
  friend class Stream;
  StreamCalls(Stream stream, Communicator communicator)
      : stream_(std::move(stream)), communicator_(std::move(communicator)) {}
  void add(std::span<const Call> calls) const;

  Stream stream_;
  Communicator communicator_;
};

}  // namespace shoal
