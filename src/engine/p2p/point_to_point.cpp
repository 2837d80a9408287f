#include "engine/p2p/point_to_point.hpp"

namespace shoal::detail {

PointToPoint::PointToPoint(GroupTransport& transport, const Kernels& kernels)
    : channels_(transport, kernels),
      sender_(channels_),
      receiver_(channels_),
      stalls_(transport.size() + 1) {}

void PointToPoint::add(Request& request, CompletionList& completions) {
  if (request.call->collective == Collective::send) return sender_.add(request);
  receiver_.add(request, completions);
}

bool PointToPoint::advance(CompletionList& completions) {
  const GroupTransport& transport = channels_.transport();
  const std::uint64_t before = steps_with(any_source);
  // Ranks that all send many messages before they receive would otherwise wait for ever.
  bool drains = is_stalled_;
  for (int rank = 0; rank < transport.size(); ++rank) {
    if (!channels_.open_with(rank).empty() || sender_.owes(rank)) {
      drains |= !sender_.advance(rank, completions);
    }
  }
  if (transport.net() != nullptr && busy()) transport.net()->messages().poll();
  for (int i = 0, rank = receiver_.first_served(); i < transport.size() && busy(); ++i) {
    receiver_.advance(rank, drains, completions);
    if (++rank == transport.size()) rank = 0;
  }
  if (completions.any()) is_stalled_ = false;
  return steps_with(any_source) != before;
}

void PointToPoint::fail(CompletionList& completions, const std::exception_ptr& error) {
  for (int peer = any_source; peer < channels_.transport().size(); ++peer) {
    while (Request* request = channels_.open_with(peer).front()) {
      channels_.fail(*request, error, completions);
    }
  }
}

bool PointToPoint::cancel(Request& request, const std::exception_ptr& error,
                          CompletionList& completions) {
  using enum Request::State;
  if (request.state == none || request.state == matched || request.state == moving) return false;
  if (request.call->collective == Collective::send) {
    sender_.withdraw(request);
  } else {
    receiver_.withdraw(request);
  }
  channels_.fail(request, error, completions);
  return true;
}

void PointToPoint::cancel_all(int peer, const std::exception_ptr& error,
                              CompletionList& completions) {
  for (Request* next = channels_.open_with(peer).front(); next != nullptr;) {
    cancel(*std::exchange(next, TransferChannels::OpenRequests::after(*next)), error, completions);
  }
}

const Request* PointToPoint::awaited_with(int peer) const {
  const Request* request = channels_.open_with(peer).front();
  while (request != nullptr && !request->task->has_waiter()) {
    request = TransferChannels::OpenRequests::after(*request);
  }
  return request;
}

void PointToPoint::forget(int rank) {
  sender_.forget(rank);
  receiver_.forget(rank);
}

std::optional<PointToPoint::Pending> PointToPoint::first_pending() const {
  for (int rank = 0; rank < channels_.transport().size(); ++rank) {
    if (const auto pending = pending_on(rank)) return pending;
  }
  return pending_on(any_source);
}

std::optional<PointToPoint::Pending> PointToPoint::first_awaited() const {
  for (int peer = any_source; peer < channels_.transport().size(); ++peer) {
    if (const Request* request = awaited_with(peer)) return describe(*request);
  }
  return std::nullopt;
}

std::optional<PointToPoint::Pending> PointToPoint::pending_on(int peer) const {
  const Request* request = channels_.open_with(peer).front();
  return request != nullptr ? std::optional(describe(*request)) : std::nullopt;
}

}  // namespace shoal::detail
