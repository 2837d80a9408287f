// Starts calls in the order that they would have if each future's callback ran when it was
// attached, which is the same on every rank. A callback keeps that place in its thread's order, its
// own calls go there, and later calls queue until it has returned.
//
// A callback's future may depend on a call that queues behind it, as when a peer answers a receive
// only after that call. So calls overtake a callback whose future stays pending for seconds. But no
// collective overtakes one on its future's group, and no call one that is known to make calls of
// its kind, but for a transfer that overtakes a transfer's callback.
// If an overtaken callback makes a call that should have come first, that call's group fails.
#pragma once

#include <chrono>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "accelerator.hpp"

namespace shoal::pytorch::sequencer {

using GroupId = std::uint64_t;

// Calls of one sequence match their peers' by their order.
struct Sequence {
  enum class Kind : std::uint8_t { collectives, sends, receives };

  bool is_transfer() const { return kind != Kind::collectives; }
  // NOLINTNEXTLINE(modernize-use-nullptr): the compiler compares its result with 0.
  auto operator<=>(const Sequence&) const = default;

  GroupId group = 0;
  Kind kind = Kind::collectives;
  int peer = 0;
  int tag = 0;
};

struct Submission {
  const char* name;
  Sequence sequence;
  Carrier carrier;
  std::chrono::milliseconds timeout;  // A collective fails if nothing moves ahead of it so long.
  // Runs once, under a lock, on any thread: it may not block, throw or take the GIL. It gets the
  // error that prevents the call, if any, and whether the call has had to queue. If it returns
  // true, the group's later collectives queue until `release`.
  std::function<bool(const std::exception_ptr& error, bool has_queued)> start;
  // It destroys the group, and waits only briefly for callbacks that may have no use for that.
  bool is_last = false;
};

// Whether there is no callback and no queue, so that a call may start without being submitted.
bool is_idle();
void submit(Submission submission);
void release(GroupId group);

// A place among a group's collectives, for a thread that makes blocking calls there.
class Turn {
 public:
  Turn(const char* name, GroupId group, Carrier carrier, std::chrono::milliseconds timeout,
       bool is_last = false);
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn();

  // Whether the turn has come by `deadline`. Throws if it never will.
  bool wait_until(std::chrono::steady_clock::time_point deadline) const;

 private:
  struct State;
  const GroupId group_;
  const Carrier carrier_;
  const std::shared_ptr<State> state_;
};

// A callback that is being attached to a pending future.
struct Attachment {
  enum class Awaits : std::uint8_t {
    collectives,
    transfers,  // At least one, which may stay open for ever.
    unknown,    // The program completes the future, perhaps in an earlier callback.
  };

  const void* future;
  std::int64_t code;  // Equal for callbacks that run the same code.
  Awaits awaits;
  std::vector<GroupId> groups;  // Of the collectives.
};

struct Callback;
using CallbackPointer = std::shared_ptr<Callback>;

CallbackPointer attach(Attachment attachment);
// The calls that its future awaits have ended. Never blocks, so Shoal's threads may call it.
void mark_due(const CallbackPointer& callback);
// Its future has completed. Runs `body` now, or on another thread if it might wait for this one.
void run(const CallbackPointer& callback, std::function<void()> body);

// Callbacks with this code make collectives, or else sends or receives.
void note_call(std::int64_t code, bool is_transfer);
// The same for the callback that this thread is running, if any.
void note_call(bool is_transfer);

// While it lives, this thread runs a callback of a future that had completed.
class InlineCallback {
 public:
  explicit InlineCallback(std::int64_t code);
  InlineCallback(const InlineCallback&) = delete;
  InlineCallback& operator=(const InlineCallback&) = delete;
  ~InlineCallback();

 private:
  std::optional<std::int64_t> outer_;
};

// This thread is blocked in Shoal.
void note_blocked();
// No callback will run any more. What has queued never starts, and nothing else queues.
void close();

}  // namespace shoal::pytorch::sequencer
