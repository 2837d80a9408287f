// The engine's side of one communicator on one rank: its queue of calls, channels and error.
//
// The public `Communicator` is a handle to a `CommImpl`, which holds names and settings, and closes
// the group when the last handle goes. `Progress` may keep the `Group` alive a little longer.
#pragma once

#include <cstdint>
#include <exception>
#include <memory>
#include <optional>
#include <span>
#include <string_view>

#include "engine/context.hpp"
#include "engine/diagnose/diagnosis.hpp"
#include "engine/diagnose/hang_detector.hpp"
#include "engine/diagnose/id_mismatch.hpp"
#include "engine/execute/collective_runner.hpp"
#include "engine/p2p/point_to_point.hpp"
#include "engine/progress/task.hpp"
#include "engine/progress/thread_state.hpp"

namespace shoal::detail {

// Any thread may use it: whichever holds its `ProgressLock` advances the calls. Each group has its
// own lock, channels and queue, so a stalled group holds up no other.
class Group : public std::enable_shared_from_this<Group> {
 public:
  // `members` are ranks of the job. All of them must give the same id, which is not 0.
  Group(std::shared_ptr<Context> context, std::uint64_t id, std::span<const int> members, int rank,
        std::string_view name, const Settings& settings);

  // These two block, and throw the call's error.
  void run(const Call& call);
  void run(std::span<const Call> batch);
  // Never waits for a peer.
  void start(const std::shared_ptr<AsyncTask>& task);
  // Queues a collective now that will `start` later, or a placeholder until `release`. Later
  // collectives wait behind it. It runs no callback. A placeholder is never put before its `cause`,
  // the collective whose callback will use it.
  void hold(Request& request, const Request* cause = nullptr);
  void release(Request& placeholder);

  // For `Progress`. True if a call advanced, or may have: then it is not safe to sleep.
  // A caller that has read the clock gives the time, with which the group's waits are measured.
  bool try_advance(ProgressBudget budget, std::optional<Clock::time_point> now = {});
  // Fails the calls that can never complete, and a collective that has timed out.
  void inspect(Clock::time_point now);
  // Fails the group if `task`, for which this thread has `waited` so long, has timed out or is
  // blocked by a peer's teardown.
  void inspect_wait(Clock::time_point now, const Task& task, Clock::duration waited);
  // Runs the program's interrupt check. If that throws, calls `interrupt` and rethrows.
  void check_interrupt();

  // For a subgroup, before its first call.
  void set_origin(GroupOrigin origin);
  void set_timeout(Seconds timeout);
  // `reason` follows "rank 3 aborted the communicator".
  void abort(std::string_view reason = ".");
  std::exception_ptr error();
  // These three are as in `Communicator` and `Handle`.
  void interrupt();
  void finalize();
  bool cancel(Task& task);
  // Aborts the group, and shows its members that this rank wants to shrink it.
  void begin_shrink();
  enum class MemberState : std::uint8_t { awaited, shrinks, gone, has_destroyed };
  // After `begin_shrink`: what each member has done. Probes the remote ones that are still awaited.
  std::vector<MemberState> poll_members();
  // Cancels or aborts what is unfinished, and frees the group's shared memory. Afterwards only
  // `Progress` may use the group.
  void close();

  std::uint64_t id() const { return id_; }
  bool has_blocked_caller() const { return blocked_callers_ != 0; }

  std::size_t index_in_progress = 0;  // Belongs to `Progress`, under its mutex.

 private:
  class ProgressGuard;
  struct BlockedCaller {
    explicit BlockedCaller(Group& group) : count(group.blocked_callers_) { ++count; }
    ~BlockedCaller() { --count; }
    std::atomic<int>& count;
  };
  enum class Stage : bool { unsubmitted, started };

  bool has_transfers() const { return p2p_ && p2p_->busy(); }
  bool has_requests() const { return p2p_ && p2p_->has_requests(); }
  std::size_t unfinished_collectives() const { return collectives_.size() - placeholders_; }
  // The collective that is under way or may start, or null.
  Request* current_collective() const {
    Request* first = collectives_.front();
    return first != nullptr && !first->is_held ? first : nullptr;
  }
  // The number of the last collective that has been submitted.
  std::uint64_t last_collective() const {
    return transport_.control_block().call_log.finished() + unfinished_collectives();
  }
  bool busy() const { return current_collective() != nullptr || has_transfers(); }
  std::uint64_t steps() const {
    return runner_.steps_taken() + started_ + (p2p_ ? p2p_->steps_with(any_source) : 0);
  }
  // Of the calls whose waits are measured: the collective, or else the sends and receives.
  std::uint64_t timed_steps() const {
    return current_collective() != nullptr ? runner_.steps_taken() + started_ : steps();
  }
  int awaited_peer() const;
  void publish_wait();
  Diagnosis diagnosis();
  Signature record(const Call& call, const CheckedCall& checked, int algorithm);
  Signature begin(const Call& call, const CheckedCall& checked);
  void queue(const Call& call, const CheckedCall& checked, Stage stage,
             const std::exception_ptr& thrown = {});
  void complete(Task& task, Stage stage, const std::exception_ptr& thrown = {});
  void submit(std::span<Request> requests, ProgressBudget budget, CompletionList& completions);
  static Request* place_after(const Request& cause, Request& place);
  void remove_placeholder(Request& placeholder);
  void submit_transfer(Request& request, CompletionList& completions);
  void advance(ProgressBudget budget, CompletionList& completions);
  void advance_collectives(Backoff& backoff, CompletionList& completions);
  // These four do not throw even without memory, since unfinished calls point into callers' stacks.
  void add_to_progress(CompletionList& completions);
  void fail(const std::exception_ptr& thrown, CompletionList& completions);
  void fail(const Error& error, CompletionList& completions);
  void abort(std::string_view reason, CompletionList& completions);

  template <class Check>
  void inspect_with(Check check);
  void fail_if_still_stalled(const HangDetector::StallReport& report, CompletionList& completions);
  bool fail_open_transfers(const HangDetector::StallReport& report, CompletionList& completions);
  std::vector<PointToPoint::Pending> awaited_transfers(const Task& task) const;
  void fail_if_ids_differ(Clock::time_point now, const Task& task, Clock::duration waited);
  void fail_if_blocked_by(const HangDetector::BlockingPeer& blocker);
  std::optional<std::string> name_if_behind(const Teardown& notice, bool in_transfer);
  void cancel_transfers(CompletionList& completions);
  std::exception_ptr cancellation(const char* reason);
  void warn_of_unseen_mismatch();

  std::shared_ptr<Context> context_;
  std::uint64_t id_;
  Planner& planner_;

  ProgressLock lock_;
  GroupTransport transport_;
  CollectiveRunner runner_;
  RequestList collectives_;
  std::size_t placeholders_ = 0;        // In `collectives_`.
  std::uint64_t started_ = 0;           // As in the call log, which is gone after `close`.
  std::uint32_t sequence_hash_;         // Of all the collectives so far.
  bool in_progress_list_ = false;       // In the list that `Progress` drives.
  std::unique_ptr<CallTracer> tracer_;  // Null unless calls are traced or logged.
  std::unique_ptr<PointToPoint> p2p_;
  // The threads that can be expected to make this group's collectives. The addresses only identify
  // them, at no cost to a call, and are never dereferenced.
  const ThreadState* const creator_ = &this_thread_state;
  const ThreadState* last_submitter_ = nullptr;
  std::exception_ptr error_;
  bool is_closed_ = false;
  RequestList finalizers_;  // The waits of `finalize`, which end when no call is left.
  std::atomic<int> blocked_callers_{0};
  HangDetector hang_detector_;
  std::optional<IdMismatchDetector> id_mismatch_;
};

}  // namespace shoal::detail
