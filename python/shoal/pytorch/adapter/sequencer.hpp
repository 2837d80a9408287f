// Makes all ranks start their calls in one order, although futures' callbacks run at varying times.
//
// The order is the one that the calls would have if each callback ran at the moment when it was
// attached. A callback keeps that place in its thread's order, its own calls go there, and later
// calls queue until it has returned. call_order.hpp has the exceptions, which avoid deadlock.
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

// A stream of calls that match their peers' calls by order alone.
struct Sequence {
  enum class Kind : std::uint8_t { collectives, sends, receives };

  bool is_p2p() const { return kind != Kind::collectives; }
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
  Communicators comms;
  std::chrono::milliseconds timeout;  // A queued collective fails after this long with no progress.
  // Runs once, under a lock, on any thread: it may not block, throw or take the GIL. It gets the
  // error that prevents the call, if any, and whether the call has had to queue. If it returns
  // true, the group's later collectives queue until `release`.
  std::function<bool(const std::exception_ptr& error, bool has_queued)> start;
  // The call destroys the group, so it waits only briefly for callbacks of other groups' futures.
  bool is_shutdown = false;
};

// Whether no callback is pending and no call is queued, so that calls need not be submitted.
bool is_idle();
// Identifies the callback that this thread is running, behind which later calls queue. Or null.
const void* running_callback();
void submit(Submission submission);
void release(GroupId group);

// A callback that is being attached to a pending future.
struct Attachment {
  enum class Awaits : std::uint8_t {
    collectives,
    p2p,      // At least one send or receive, which may never be matched.
    unknown,  // The program completes the future, perhaps in an earlier callback.
  };

  const void* future;
  std::int64_t code;  // Equal for callbacks that run the same code.
  Awaits awaits;
  std::vector<GroupId> groups;  // The groups of the awaited collectives.
};

struct OrderedCallback;
using CallbackPointer = std::shared_ptr<OrderedCallback>;

CallbackPointer attach(Attachment attachment);
// Reports that the calls behind the callback's future have ended. Shoal's threads may call this,
// since it never blocks.
void mark_due(const CallbackPointer& callback);
// Call when the future completes. `body` runs now, or in the pool if it might wait for this thread.
void run(const CallbackPointer& callback, std::function<void()> body);

// Records that callbacks with this code make collectives, or else sends or receives.
void note_call(std::int64_t code, bool is_p2p);
// Records the same for the callback that this thread is running, if any.
void note_call(bool is_p2p);

// While it lives, this thread is running a callback whose future was complete when it was attached.
class InlineCallback {
 public:
  explicit InlineCallback(std::int64_t code);
  InlineCallback(const InlineCallback&) = delete;
  InlineCallback& operator=(const InlineCallback&) = delete;
  ~InlineCallback();

 private:
  std::optional<std::int64_t> outer_;
};

// Reports that this thread is blocked in Shoal, and not in the program's own code.
void note_blocked();
// For Python's exit, after which no callback runs. Queued calls never start, and no more queue.
void close();

}  // namespace shoal::pytorch::sequencer
