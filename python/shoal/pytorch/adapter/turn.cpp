// How a blocking call takes its place in the order of calls.
#include "interrupts.hpp"
#include "sequencer.hpp"

namespace shoal::pytorch::sequencer {

struct Turn::State {
  Event has_come;
  std::exception_ptr error;
  // Set by the first of the turn's start and its owner's end. The second releases the group.
  std::atomic<bool> is_half_over = false;
};

Turn::Turn(const char* name, GroupId group, Carrier carrier, std::chrono::milliseconds timeout,
           bool is_last)
    : group_(group), carrier_(std::move(carrier)), state_(std::make_shared<State>()) {
  const auto start = [state = state_](const std::exception_ptr& error, bool /*has_queued*/) {
    state->error = error;
    const bool takes_group = !error && !state->is_half_over.exchange(true);
    state->has_come.set();
    return takes_group;
  };
  submit({name, {group}, carrier_, timeout, start, is_last});
}

Turn::~Turn() {
  if (state_->is_half_over.exchange(true)) release(group_);
}

bool Turn::wait_until(Clock::time_point deadline) const {
  if (!interrupting(carrier_, [&] { return state_->has_come.wait_until(deadline); })) return false;
  if (state_->error) std::rethrow_exception(state_->error);
  return true;
}

}  // namespace shoal::pytorch::sequencer
