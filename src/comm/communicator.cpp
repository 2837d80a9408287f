// A communicator's calls, blocking and asynchronous, and their handles.
#include "shoal/communicator.hpp"

#include "base/fail.hpp"
#include "comm/comm_impl.hpp"
#include "engine/progress/callbacks.hpp"
#include "engine/progress/reservation.hpp"

namespace shoal {

using detail::AsyncTask;

namespace {

// Wraps `callback` so that the collectives which it starts in `group` come before all that are
// issued from now on. The reservation ends when the callback returns.
AsyncTask::Callback with_reserved_order(const AsyncTask::Callback& callback,
                                        const std::shared_ptr<detail::Group>& group,
                                        const AsyncTask& task) {
  using detail::Reservation;
  const auto slot = std::make_shared<std::unique_ptr<Reservation>>();
  *slot = std::make_unique<Reservation>(group, task.requests().front());
  return [callback, slot](const std::exception_ptr& error) {
    const std::unique_ptr<Reservation> reservation = std::move(*slot);
    const Reservation::Use use(reservation.get());
    callback(error);
  };
}

}  // namespace

int Communicator::rank() const { return impl_->rank; }
int Communicator::size() const { return impl_->size(); }
const std::string& Communicator::name() const { return impl_->name; }
const std::vector<int>& Communicator::world_ranks() const { return impl_->world_ranks; }

void Communicator::run(const Call& call) const { impl_->checked_group().run(call); }

void Communicator::run(const Batch& batch) const { impl_->checked_group().run(batch.calls()); }

AsyncCalls Communicator::async() const { return AsyncCalls(impl_); }

void Communicator::set_timeout(std::chrono::duration<double> timeout) const {
  impl_->checked_group().set_timeout(impl_->settings.with({.timeout = timeout}).timeout);
}

void Communicator::set_thread_limit(int threads) const {
  if (threads < 1) {
    detail::fail(ErrorCode::invalid_argument, "the thread limit must be 1 or more, not {}.",
                 threads);
  }
  impl_->context.worker_pool.set_limit(threads);
}

void Communicator::abort() const { impl_->checked_group().abort(); }

void Communicator::interrupt() const { impl_->checked_group().interrupt(); }

void Communicator::finalize() const { impl_->checked_group().finalize(); }

std::exception_ptr Communicator::error() const { return impl_->checked_group().error(); }

Handle AsyncCalls::run(const Call& call) const { return start({&call, 1}); }
Handle AsyncCalls::run(const Batch& batch) const { return start(batch.calls()); }

Handle AsyncCalls::start(std::span<const Call> calls) const {
  impl_->check_process();
  Handle handle;
  handle.impl_ = impl_;
  handle.task_ = std::make_shared<AsyncTask>(calls, impl_->rank, impl_->size());
  impl_->group->start(handle.task_);
  return handle;
}

bool Handle::test() const {
  if (!task_) return true;
  impl_->check_process();
  if (!task_->done()) impl_->context.progress.poll();
  if (!task_->done()) return false;
  task_->throw_if_failed();
  return true;
}

void Handle::wait() const { wait_for(Seconds::max()); }

bool Handle::wait_for(std::chrono::duration<double> limit) const {
  if (!task_) return true;
  impl_->check_process();
  if (limit.count() > 0 && !task_->done()) detail::check_may_block();
  if (!task_->done() &&
      !impl_->context.progress.wait(*impl_->group, *task_, deadline_after(limit))) {
    return false;
  }
  task_->throw_if_failed();
  return true;
}

bool Handle::cancel() const {
  if (!task_) return false;
  impl_->check_process();
  // A callback of the cancelled call may destroy this handle.
  const Handle self = *this;
  return self.impl_->group->cancel(*self.task_);
}

void Handle::then(const std::function<void(std::exception_ptr)>& callback) const {
  // The callback may destroy this handle.
  const Handle self = *this;
  if (!task_) return detail::run_completion(callback, nullptr);
  impl_->check_process();
  const detail::InLibrary in_library;
  if (task_->done()) return detail::run_completion(callback, task_->error());
  // A send or receive may never be matched, so later collectives must not wait for its callback.
  const auto ordered =
      task_->is_collective() ? with_reserved_order(callback, impl_->group, *task_) : callback;
  if (self.task_->add_callback(ordered))
    return self.impl_->context.progress.hurry_progress_thread();
  detail::run_completion(ordered, self.task_->error());
}

}  // namespace shoal
