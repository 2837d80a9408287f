// A process group's side of PyTorch's flight recorder, timing and abort hooks.
#include "backend.hpp"

namespace shoal::pytorch {

std::shared_ptr<const flight_recorder::GroupLabel> Backend::label() {
  static std::atomic<std::uint64_t> labels_made = 0;
  const std::lock_guard lock(mutex_);
  // Made on first use, since PyTorch names a group after creating it.
  if (!label_) {
    label_ = std::make_shared<flight_recorder::GroupLabel>(flight_recorder::GroupLabel{
        labels_made++, pg_uid_ + label_suffix_, pg_desc_, global_ranks(), rank_});
  }
  return label_;
}

OpTrace Backend::start_trace(const OpInfo& info, const OpRequest& request, const OpContext& context,
                             std::uint64_t collectives, Milliseconds timeout) {
  OpTrace trace;
  if (flight_recorder::is_enabled()) {
    const bool is_p2p = c10d::isP2POp(info.type);
    const std::uint64_t transfers = is_p2p ? ++transfers_ : transfers_.load();
    const int peer = is_p2p ? request.calls.front().peer : 0;
    trace.record = flight_recorder::add(
        label(), {info.title, info.type, collectives, transfers, peer, timeout}, info.inputs,
        info.results);
  }
  // A call on device memory ends when it is enqueued, which says nothing of how long it takes.
  if (times_calls_ && !context.comms.gpu) trace.stopwatch = std::make_shared<Stopwatch>();
  return trace;
}

void Backend::poll_pending() {
  for (const auto& pending : {pending_collectives_, pending_p2p_}) {
    for (const auto& state : pending->unfinished()) state->wait_until(Clock::time_point::min());
  }
}

void Backend::run_abort_hooks_if_failed() {
  if (const auto comms = comms_if_any(); comms && comms->error()) abort_hooks_->run();
}

}  // namespace shoal::pytorch
