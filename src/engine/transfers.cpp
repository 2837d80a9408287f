#include "engine/transfers.hpp"

namespace shoal::detail {

Transfers::Transfers(Mailbox& mailbox, const Kernels& kernels)
    : channels_(mailbox, kernels),
      sender_(channels_),
      receiver_(channels_),
      stalls_(mailbox.size() + 1) {}

void Transfers::add(Request& request, Endings& endings) {
  if (request.call->collective == Collective::send) return sender_.add(request);
  receiver_.add(request, endings);
}

bool Transfers::advance(Endings& endings) {
  const Mailbox& mailbox = channels_.mailbox();
  const std::uint64_t before = steps_with(any_source);
  // Ranks that all send many messages before they receive would otherwise wait for ever.
  bool empties_channels = is_stalled_;
  for (int rank = 0; rank < mailbox.size(); ++rank) {
    if (!channels_.open_with(rank).empty() || sender_.owes(rank)) {
      empties_channels |= !sender_.advance(rank, endings);
    }
  }
  if (mailbox.exchange() != nullptr && busy()) mailbox.exchange()->poll();
  for (int i = 0, rank = receiver_.first_served(); i < mailbox.size() && busy(); ++i) {
    receiver_.advance(rank, empties_channels, endings);
    if (++rank == mailbox.size()) rank = 0;
  }
  if (endings.any()) is_stalled_ = false;
  return steps_with(any_source) != before;
}

void Transfers::fail(Endings& endings, const std::exception_ptr& error) {
  for (int peer = any_source; peer < channels_.mailbox().size(); ++peer) {
    while (Request* request = channels_.open_with(peer).front()) {
      channels_.fail(*request, error, endings);
    }
  }
}

bool Transfers::cancel(Request& request, const std::exception_ptr& error, Endings& endings) {
  using enum Request::State;
  if (request.state == none || request.state == matched || request.state == moving) return false;
  if (request.call->collective == Collective::send) {
    sender_.withdraw(request);
  } else {
    receiver_.withdraw(request);
  }
  channels_.fail(request, error, endings);
  return true;
}

void Transfers::cancel_all(int peer, const std::exception_ptr& error, Endings& endings) {
  for (Request* next = channels_.open_with(peer).front(); next != nullptr;) {
    cancel(*std::exchange(next, TransferChannels::OpenRequests::after(*next)), error, endings);
  }
}

bool Transfers::is_awaited(int peer) const {
  const Request* request = channels_.open_with(peer).front();
  while (request != nullptr && !request->task->has_waiter()) {
    request = TransferChannels::OpenRequests::after(*request);
  }
  return request != nullptr;
}

void Transfers::forget(int rank) {
  sender_.forget(rank);
  receiver_.forget(rank);
}

std::optional<Transfers::Pending> Transfers::first_pending() const {
  for (int rank = 0; rank < channels_.mailbox().size(); ++rank) {
    if (const auto pending = pending_on(rank)) return pending;
  }
  return pending_on(any_source);
}

std::optional<Transfers::Pending> Transfers::pending_on(int peer) const {
  const Request* request = channels_.open_with(peer).front();
  return request != nullptr ? std::optional(describe(*request)) : std::nullopt;
}

}  // namespace shoal::detail
