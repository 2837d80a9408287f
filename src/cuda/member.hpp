// Takes a rank's meetings through their steps. Collectives go one after another, and transfers each
// on its own. A blocking call steps on its caller; the others step in the engine's callbacks.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <exception>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "cuda/event_queue.hpp"
#include "cuda/meeting.hpp"

namespace shoal::detail::gpu {

using Callback = std::function<void(std::exception_ptr)>;

// One call or one batch. Its member's mutex guards it until it has ended, and then only
// whoever ended it touches the callbacks.
struct Task {
  std::size_t unfinished = 0;
  bool is_async = false;
  bool ended = false;
  std::exception_ptr error;
  SharedEvent end;  // Of an asynchronous task, unless the device is broken.
  std::vector<Callback> callbacks;
};

// Any thread may use it.
class Member : public std::enable_shared_from_this<Member> {
 public:
  // The member closes when the last copy of this pointer goes. It may live on a moment longer.
  static std::shared_ptr<Member> open(const Communicator& host, const std::shared_ptr<Device>& gpu,
                                      const cuda::Options& options);
  Member(const Communicator& host, const std::shared_ptr<Device>& gpu,
         const cuda::Options& options);

  // Throws in a forked child.
  Site& site();

  // Blocks until the calls are in the stream, and throws their error.
  void run(std::span<const Call> calls, Stream stream);
  // Never waits for a peer.
  std::shared_ptr<Task> start(std::span<const Call> calls, Stream after);
  bool has_ended(const Task& task);
  // Whether the task has ended by the deadline.
  bool wait(const Task& task, Clock::time_point deadline = Clock::time_point::max());
  // Waits, and makes the stream follow an asynchronous task. Throws the task's error.
  void join(const Task& task, Stream stream);
  void call_at_end(Task& task, const Callback& callback);

  // Once the event has passed, these throw the communicator's error, if any. Null has passed.
  bool has_passed(Event event);
  void synchronize(Event event);
  void synchronize(Stream stream);
  void abort(const char* how);

 private:
  struct Entry {
    Entry(Site& site, const Call& call, Stream stream, const SharedEvent& start)
        : meeting(site, call, stream, start) {}

    Meeting meeting;
    std::shared_ptr<Task> task;
    // Under the mutex.
    Handle awaited;
    bool is_cancellable = false;
  };
  using Entries = std::list<Entry>;
  using Endings = std::vector<std::shared_ptr<Task>>;

  // All the calls are checked before any starts.
  Entries prepare(const std::shared_ptr<Task>& task, std::span<const Call> calls, Stream stream,
                  const SharedEvent& start);
  void submit(Entries added, bool may_block);
  void advance(Entries::iterator entry, std::exception_ptr outcome, bool may_block);
  // These two throw only what the check for interrupts throws.
  void drive(const Awaited& awaited);
  bool drive(const Task& task, Clock::time_point deadline);
  bool has_ended(const Awaited& awaited, std::exception_ptr& outcome);
  void resume_after(const Awaited& awaited, Entries::iterator entry);
  // Returns the collective that is next to start, if it falls to the caller.
  std::optional<Entries::iterator> end(Entries::iterator entry, Endings& ended);
  Handle awaited_by(const Task* task) const;
  void interrupt();
  void await_failed(const Task* task);
  void refuse_capture(Stream stream);
  [[noreturn]] void fail_on_device(const Error& error);
  void cancel_transfers();
  void close();

  Site site_;
  const ForkCheck fork_;
  std::shared_ptr<Member> abandoned_;  // Itself, if it cannot be closed and so must never die.
  Stream side_stream_ = nullptr;
  EventQueue copies_;
  PollingThread watchdog_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::uint64_t changes_ = 0;
  Entries collectives_;  // The first is under way.
  Entries transfers_;
};

}  // namespace shoal::detail::gpu
