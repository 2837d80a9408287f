#pragma once

#include <cstdint>
#include <exception>
#include <memory>
#include <optional>
#include <span>
#include <string_view>

#include "engine/context.hpp"
#include "engine/diagnosis.hpp"
#include "engine/operation.hpp"
#include "engine/task.hpp"
#include "engine/transfers.hpp"
#include "engine/watch.hpp"

namespace shoal::detail {

// One rank's calls on one communicator. Any thread may use it: whoever holds its token moves them.
// Each group has its own token, channels and queue, so a stalled one holds up no other.
class Group : public std::enable_shared_from_this<Group> {
 public:
  // `members` are ranks of the job. All must give the same id, which is not 0.
  Group(std::shared_ptr<Context> context, std::uint64_t id, std::span<const int> members, int rank,
        std::string_view name, const Settings& settings);

  // Blocks, and throws the call's error.
  void run(const Call& call);
  void run(std::span<const Call> batch);
  // Never waits for a peer.
  void start(const std::shared_ptr<AsyncTask>& task);

  // For `Progress`. True if something moved, or may have: then it is not safe to sleep.
  bool try_advance(Allowance allowance);
  // Fails the group if its calls have stalled for good, or for too long.
  void inspect(Clock::time_point now);

  void set_timeout(Seconds timeout);
  // `reason` follows "rank 3 aborted the communicator".
  void abort(std::string_view reason = ".");
  std::exception_ptr error();
  // Aborts what is unfinished, and gives up the group's memory. Only `Progress` may call after it.
  void close();

  std::size_t place_in_progress = 0;  // While `Progress` lists it, and only under that lock.

 private:
  class Turn;
  enum class Arrival : bool { fresh, started };

  bool has_transfers() const { return transfers_ && transfers_->busy(); }
  bool busy() const { return !collectives_.empty() || has_transfers(); }
  std::uint64_t steps() const {
    return operation_.steps_taken() + started_ + (transfers_ ? transfers_->steps_taken() : 0);
  }
  Diagnosis diagnosis();
  void begin(const Call& call, const Shape& shape);
  void queue(const Call& call, const Shape& shape, Arrival arrival,
             const std::exception_ptr& thrown = {});
  void complete(std::span<Request> requests, Arrival arrival,
                const std::exception_ptr& thrown = {});
  void submit(std::span<Request> requests, Allowance allowance, Endings& endings);
  void advance(Allowance allowance, Endings& endings);
  void advance_collectives(Patience& patience, Endings& endings);
  // These do not throw even without memory, since unfinished calls point into callers' stacks.
  void enlist(Endings& endings);
  void fail(const std::exception_ptr& thrown, Endings& endings);
  void fail(const Error& error, Endings& endings);
  void abort(std::string_view reason, Endings& endings);

  void warn_of_unseen_mismatch();

  std::shared_ptr<Context> context_;
  Planner& planner_;

  Token token_;
  Mailbox mailbox_;
  Operation operation_;
  RequestList collectives_;
  std::uint64_t started_ = 0;  // As in the history, which is gone after `close`.
  std::uint32_t mark_;         // For the next collective.
  bool listed_ = false;        // With `Progress`.
  std::unique_ptr<Transfers> transfers_;
  std::exception_ptr error_;
  Watch watch_;
};

}  // namespace shoal::detail
