// A process group's side of PyTorch's flight recorder, timing and abort hooks.
#include "backend.hpp"

namespace shoal::pytorch {

// It is made on first use, since PyTorch names a group after creating it.
const flight_recorder::GroupLabel& Backend::label() {
  if (const auto* const known = label_.load()) return *known;
  static std::atomic<std::uint64_t> labels_made = 0;
  const std::lock_guard lock(mutex_);
  if (label_ == nullptr) {
    const auto made = std::make_shared<flight_recorder::GroupLabel>();
    made->id = labels_made++;
    made->name = pg_uid_ + label_suffix_;
    made->description = pg_desc_;
    made->global_ranks = global_ranks();
    made->rank = rank_;
    label_ = labels_.emplace_back(made).get();
  }
  return *label_;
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
  if (const auto comms = comms_if_any()) abort_hooks_->run_if_failed(*comms);
}

}  // namespace shoal::pytorch
