#include "engine/helper.hpp"

#include <pthread.h>

#include <csignal>
#include <future>
#include <optional>

#include "base/fail.hpp"
#include "engine/callbacks.hpp"

namespace shoal::detail {
namespace {

constexpr std::chrono::milliseconds sweep_period(200);
thread_local bool is_helper = false;

// A new thread inherits the mask, and the program's signals are not for ours.
class SignalsBlocked {
 public:
  SignalsBlocked() {
    sigset_t all;
    sigfillset(&all);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&all, fault);
    pthread_sigmask(SIG_BLOCK, &all, &before_);
  }
  ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_{};
};

void serve(const std::shared_ptr<Context>& context, std::promise<void> started,
           std::promise<bool> ended) {
  is_helper = true;
  std::function<void()> say_parked = [&] { ended.set_value(false); };
  before_parking = &say_parked;
  pthread_setname_np(pthread_self(), "shoal-helper");
  std::optional<Lifeline> lifeline;
  try {
    lifeline.emplace(context->station.segment().record(context->station.rank()));
  } catch (...) {
    return started.set_exception(std::current_exception());
  }
  started.set_value();
  Clock::time_point next_sweep = Clock::now() + sweep_period;
  while (!context->progress.helper_must_stop()) {
    try {
      context->progress.help(sweep_period);
      if (Clock::now() < next_sweep) continue;
      next_sweep = Clock::now() + sweep_period;
      context->station.sweep();
    } catch (const std::exception& error) {
      warn(error.what());
    }
  }
  ended.set_value(true);
}

}  // namespace

Helper::Helper(std::shared_ptr<Context> context) : context_(std::move(context)) {
  std::promise<void> started;
  std::future<void> result = started.get_future();
  std::promise<bool> ended;
  ended_ = ended.get_future();
  try {
    const SignalsBlocked blocked;
    thread_ = std::thread(serve, context_, std::move(started), std::move(ended));
  } catch (const std::system_error& error) {
    fail(ErrorCode::system, "cannot start a thread: {}", error.what());
  }
  try {
    result.get();
  } catch (...) {
    thread_.join();
    throw;
  }
}

Helper::~Helper() {
  const NoCancellation no_cancellation;
  context_->progress.stop_helper();
  // A callback may drop the last communicator, of its own rank or of one whose helper is doing the
  // same to ours. The thread then ends by itself.
  if (is_helper || !ended_.get()) {
    thread_.detach();
  } else {
    thread_.join();
  }
}

}  // namespace shoal::detail
