// The exception that Shoal throws, and its codes.
#pragma once

#include <stdexcept>
#include <string>

#include "shoal/export.hpp"

namespace shoal {

enum class ErrorCode {
  invalid_argument = 1,  ///< A bad argument, setting or file. Nothing was sent.
  unsupported,           ///< A valid request that this build cannot serve. Nothing was sent.
  mismatch,              ///< Ranks disagree about a call, or about the job.
  timeout,               ///< A wait made no progress for the length of the timeout.
  peer_died,             ///< A rank was killed or crashed.
  peer_left,             ///< A rank exited, or destroyed its communicator, while it was needed.
  aborted,               ///< A rank called `abort`.
  system,                ///< The OS refused a resource, such as memory, a descriptor or a thread.
  forked,                ///< The communicator belongs to the parent of this process.
  cancelled,             ///< A send or a receive was cancelled. The communicator stays usable.
};

/// Every failure that Shoal reports. `what` says what happened, to which rank, and what to do.
class SHOAL_API Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message) : std::runtime_error(message), code_(code) {}

  ErrorCode code() const noexcept { return code_; }

 private:
  ErrorCode code_;
};

}  // namespace shoal
