#include "engine/progress/progress_thread.hpp"

#include <optional>

#include "base/limits.hpp"
#include "engine/progress/callbacks.hpp"
#include "support/thread.hpp"
#include "transport/shm/heap.hpp"

namespace shoal::detail {
namespace {

constexpr std::chrono::milliseconds sweep_period(200);
thread_local bool is_progress_thread = false;

void serve(const std::shared_ptr<Context>& context, std::promise<void> started,
           std::promise<bool> ended) {
  is_progress_thread = true;
  std::function<void()> say_parked = [&] { ended.set_value(false); };
  before_parking = &say_parked;
  std::optional<LivenessLock> liveness_lock;
  try {
    liveness_lock.emplace(context->allocator.segment(), context->allocator.rank());
  } catch (...) {
    return started.set_exception(std::current_exception());
  }
  const Heap::SnapshotCache snapshot_cache;
  started.set_value();
  Clock::time_point next_sweep = Clock::now() + sweep_period;
  while (!context->progress.is_stopping()) {
    try {
      context->progress.run_in_background(sweep_period);
      if (Clock::now() < next_sweep) continue;
      next_sweep = Clock::now() + sweep_period;
      context->allocator.sweep();
      Heap::SnapshotCache::sweep();
    } catch (const std::exception& error) {
      warn(error.what());
    }
  }
  ended.set_value(true);
}

}  // namespace

ProgressThread::ProgressThread(std::shared_ptr<Context> context) : context_(std::move(context)) {
  std::promise<void> started;
  std::future<void> result = started.get_future();
  std::promise<bool> ended;
  ended_ = ended.get_future();
  thread_ = start_thread(
      "shoal-progress",
      [context = context_, started = std::move(started), ended = std::move(ended)]() mutable {
        serve(context, std::move(started), std::move(ended));
      },
      describe_address_limits);
  try {
    result.get();
  } catch (...) {
    thread_.join();
    throw;
  }
}

ProgressThread::~ProgressThread() {
  const NoCancellation no_cancellation;
  context_->progress.stop_progress_thread();
  // A callback on a progress thread may drop the last communicator of its own rank, or of a rank
  // whose thread is doing the same to ours. Joining would deadlock, so the thread ends by itself.
  if (is_progress_thread || !ended_.get()) {
    thread_.detach();
  } else {
    thread_.join();
  }
}

}  // namespace shoal::detail
