// A rank's background thread. It holds the rank's `LivenessLock`, drives the calls that no other
// thread waits for, and frees retired shared memory.
#pragma once

#include <future>
#include <memory>
#include <thread>

#include "engine/context.hpp"

namespace shoal::detail {

// Once it is destroyed, the rank has left the job.
class ProgressThread {
 public:
  // Returns once the peers can see that the rank is alive.
  explicit ProgressThread(std::shared_ptr<Context> context);
  ~ProgressThread();

  const std::shared_ptr<Context>& context() const { return context_; }

 private:
  std::shared_ptr<Context> context_;
  std::future<bool> ended_;  // False if a callback has parked the thread.
  std::thread thread_;
};

}  // namespace shoal::detail
