// The handle of an asynchronous call, like MPI's `MPI_Request`.
#pragma once

#include <chrono>
#include <exception>
#include <functional>
#include <memory>

#include "shoal/export.hpp"

namespace shoal {

namespace detail {
struct CommImpl;
class AsyncTask;
}  // namespace detail

/// The call makes progress whether or not anybody waits for it. Its buffers must live until it has
/// ended: completed or failed. A handle keeps its communicator alive. Any thread may use it.
class SHOAL_API Handle {
 public:
  /// The handle of a call that has already completed.
  Handle() = default;

  /// Whether the call has completed. Never waits for a peer. Throws the call's error, if any.
  bool test() const;
  /// Blocks until the call has completed. Throws its error, if any.
  void wait() const;
  /// Like `wait`, but returns false after `limit`. The call then continues.
  bool wait_for(std::chrono::duration<double> limit) const;
  /// Ends the call's unmatched sends and receives with `ErrorCode::cancelled`, and returns whether
  /// there were any. Never blocks, and the communicator stays usable. Collectives cannot be
  /// cancelled.
  bool cancel() const;
  /// Runs `callback` with the call's error, or null, once the call has ended: at once if it already
  /// has, and otherwise on whichever thread sees it end. Never waits for a peer.
  ///
  /// The callback may start asynchronous calls, but may not block: a blocking call or wait throws
  /// there. If this call is a collective, the collectives that the callback starts on the same
  /// communicator are ordered as if they had been started at the time of `then`.
  void then(const std::function<void(std::exception_ptr)>& callback) const;

 private:
  friend class AsyncCalls;

  std::shared_ptr<detail::CommImpl> impl_;
  std::shared_ptr<detail::AsyncTask> task_;
};

}  // namespace shoal
