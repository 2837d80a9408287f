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

/// An asynchronous call. It makes progress whether or not anybody waits, and its buffers must live
/// until it has completed or failed. A handle keeps its communicator alive. Any thread may use it.
class SHOAL_API Handle {
 public:
  /// A call that has already completed.
  Handle() = default;

  /// Whether the call has completed. Never waits for a peer. Throws the call's error, if any.
  bool test() const;
  /// Blocks until the call has completed. Throws its error, if any.
  void wait() const;
  /// As `wait`, but returns false after `limit`, and the call goes on.
  bool wait_for(std::chrono::duration<double> limit) const;
  /// Ends the sends and receives that have not been matched, with `ErrorCode::cancelled`, and says
  /// whether there were any. Never waits, and the communicator works on. No collective can be
  /// cancelled.
  bool cancel() const;
  /// Runs `callback` once the call has ended, with its error or null: at once if it already has,
  /// otherwise on whichever thread sees it end. It may start asynchronous calls, but may not
  /// block: a blocking call or wait throws there. If this call is a collective, those that the
  /// callback starts on the same communicator come in the order that they would have if it ran now.
  void then(const std::function<void(std::exception_ptr)>& callback) const;

 private:
  friend class AsyncCalls;

  std::shared_ptr<detail::CommImpl> impl_;
  std::shared_ptr<detail::AsyncTask> task_;
};

}  // namespace shoal
