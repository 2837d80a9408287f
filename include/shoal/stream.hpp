// Ordered queues of calls, across communicators.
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
  /// An event whose point `resolve` will give. Streams may wait for it meanwhile. If its last copy
  /// goes first, they fail.
  static Event pending();
  /// Makes a pending event follow `other`, whose error it shares. Throws on any other event.
  /// Streams that then wait for each other in a ring fail when somebody waits for them.
  void resolve(const Event& other) const;

  /// Whether all that came before it has ended. Never waits. Throws the stream's error, if any.
  bool test() const;
  /// Blocks until then, and throws likewise. No timeout covers a pending event.
  void wait() const;
  /// As `wait`, but returns false after `limit`.
  bool wait_for(std::chrono::duration<double> limit) const;

 private:
  friend class Stream;
  std::shared_ptr<detail::StreamQueue> queue_;
  std::uint64_t point_ = 0;
  std::shared_ptr<void> promise_;
};

class StreamCalls;

/// Starts each item when the one before it has completed. Adding an item never waits for a peer.
/// A communicator's collectives run in the order in which they were made, on streams or not.
/// After an error the stream skips what follows, and reports that error from then on.
/// Skipping a call aborts its communicator, since the peers still expect that call.
/// Copies share the stream, any thread may use them, and its work goes on when the last is gone.
class SHOAL_API Stream {
 public:
  Stream();

  /// `stream.on(world).all_reduce(in, out)` adds the call. Bad arguments throw at once.
  StreamCalls on(Communicator communicator) const;
  /// Adds a function. It runs on whichever thread reaches it, which may be this one, now.
  /// Like a callback, it may not block.
  void then(std::function<void()> function) const;
  /// Marks the present end of the stream.
  Event record() const;
  /// Holds back later items until `event` has been reached. It does not block the caller.
  void wait(const Event& event) const;
  /// Blocks until all that has been added has ended. Throws the stream's error, if any.
  void synchronize() const { record().wait(); }
  /// Fails the stream, unless it is idle, without the peers' help. It aborts the communicators of
  /// its unfinished calls, and stops waiting for events.
  void abort() const;

 private:
  friend class StreamCalls;
  std::shared_ptr<detail::StreamQueue> queue_;
};

/// The calls of a communicator in the form that adds them to a stream, and never waits for a peer.
/// Buffers must live until the stream has passed the call.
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
