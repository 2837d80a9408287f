#include "engine/p2p/receiver.hpp"

#include <algorithm>

#include "engine/diagnose/diagnosis.hpp"

namespace shoal::detail {
namespace {

bool fits(const Request& receive, Signature header) {
  const Output& out = receive.call->out;
  const bool is_equal = header.count() == out.count && header.type() == out.type;
  const bool is_shorter =
      header.count() == 0 || (header.count() < out.count && header.type() == out.type);
  return is_equal || (is_shorter && receive.call->takes_fewer);
}

// Also sets how many bytes the receive awaits.
void check_header(Request& receive, Signature header) {
  if (!fits(receive, header)) throw SignatureMismatch{receive.peer, header, header_of(receive)};
  receive.checked.out_bytes = message_bytes(header);
}

// The first entry with this tag and a source from `source` on, or the end.
template <class Table>
auto first_with(Table& table, int tag, int source) {
  const auto found = table.lower_bound({tag, source, 0});
  return found != table.end() && std::get<0>(found->first) == tag ? found : table.end();
}

// The oldest entry with this tag and source, or the end.
template <class Table>
auto oldest_with(Table& table, int tag, int source) {
  const auto found = first_with(table, tag, source);
  return found != table.end() && std::get<1>(found->first) == source ? found : table.end();
}

}  // namespace

Receiver::Receiver(TransferChannels& channels)
    : channels_(channels),
      peers_(channels.transport().size()),
      unmatched_(channels.pool()),
      unexpected_(channels.pool()),
      offers_(channels.pool()),
      latest_matches_(channels.pool()) {}

void Receiver::add(Request& request, CompletionList& completions) {
  channels_.open(request, request.call->peer);
  request.order = ++receive_count_;
  post(request, completions);
}

// Gives a receive the oldest message that has come for it, or else keeps it for a later one.
void Receiver::post(Request& request, CompletionList& completions) {
  const int tag = request.call->tag;
  const bool is_any = request.peer == any_source;
  auto found = is_any ? first_with(unexpected_, tag, first_served_)
                      : oldest_with(unexpected_, tag, request.peer);
  if (is_any && found == unexpected_.end()) found = first_with(unexpected_, tag, 0);
  if (found == unexpected_.end()) {
    unmatched_.emplace(Key(tag, request.peer, request.order), &request);
    ++receives_from(request.peer);
    return;
  }
  const int rank = std::get<1>(found->first);
  const UnexpectedMessage& message = found->second;
  match(request, rank, message.header, std::get<2>(found->first));
  if (kind_of_fragment(message.header) == FragmentKind::eager) {
    std::copy(message.data.begin(), message.data.end(), request.checked.out);
    request.moved = message.data.size();
    if (RecvState& peer = peers_[rank]; peer.buffering == &message) {
      peer.buffering = nullptr;
      set_receiving(peer, &request);
    } else {
      channels_.complete(request, completions);
    }
  }
  unexpected_.erase(found);
}

void Receiver::withdraw(Request& request) {
  unmatched_.erase({request.call->tag, request.peer, request.order});
  --receives_from(request.peer);
}

// The oldest receive for a message from `rank`, or null.
Request* Receiver::take_receive(int rank, int tag) {
  auto found = oldest_with(unmatched_, tag, rank);
  if (receives_from_any_ != 0) {
    const auto any = oldest_with(unmatched_, tag, any_source);
    if (found == unmatched_.end() ||
        (any != unmatched_.end() && any->second->order < found->second->order)) {
      found = any;
    }
  }
  if (found == unmatched_.end()) return nullptr;
  Request* request = found->second;
  --receives_from(request->peer);
  unmatched_.erase(found);
  return request;
}

void Receiver::match(Request& request, int rank, Signature header, std::uint64_t number) {
  if (request.peer == any_source) first_served_ = (rank + 1) % channels_.transport().size();
  channels_.move(request, rank);
  request.number = number;
  if (offers_.empty() && eager_matches_ == 0) {
    latest_matches_.clear();
  } else {
    std::uint64_t& latest = latest_matches_[{header.tag(), rank}];
    latest = std::max(latest, request.order);
  }
  if (kind_of_fragment(header) == FragmentKind::eager) {
    check_header(request, header);
    request.state = Request::State::moving;
    return free_credit(rank, message_bytes(header));
  }
  // An offer's header is checked when its payload comes, since until then it may be withdrawn.
  offers_.emplace(std::pair(rank, number), MatchedOffer{&request, header});
  request.state = Request::State::matched;
  peers_[rank].matched.push(request);
}

void Receiver::advance(int rank, bool drains, CompletionList& completions) {
  RecvState& peer = peers_[rank];
  for (unsigned count = 0; count < fragments_per_poll; ++count) {
    const bool wants = peer.receives != 0 || receives_from_any_ != 0 || peer.receiving != nullptr ||
                       !peer.matched.empty() || !peer.accepted.empty();
    const auto next = wants || drains ? channels_.peek(rank) : std::nullopt;
    if (!next) break;
    const Signature signature = *next;
    switch (kind_of_fragment(signature)) {
      case FragmentKind::eager:
        if (peer.receiving == nullptr && peer.buffering == nullptr) begin_message(rank, signature);
        take_eager(rank, completions);
        break;
      case FragmentKind::offer:
        begin_message(rank, signature);
        channels_.take(rank);
        break;
      case FragmentKind::payload: take_payload(rank, completions); break;
      default: drop_message(rank, signature, completions); channels_.take(rank);
    }
    if (!peer.accepted.empty()) post_destination(rank);
  }
  reply(rank);
}

// Payloads come in the order of their acceptance, so the next one's place is known.
void Receiver::post_destination(int rank) {
  if (!channels_.transport().is_remote(rank)) return;
  const Request& request = *peers_[rank].accepted.front();
  std::size_t bytes = request.checked.out_bytes;
  if (request.moved == 0) {
    const Signature header = offers_.at({rank, request.number}).header;
    if (!fits(request, header)) return;
    bytes = message_bytes(header);
  }
  const std::size_t length = channels_.fragment_bytes(rank, bytes - request.moved);
  if (length == 0) return;
  channels_.post(rank, numbered(FragmentKind::payload, request.number),
                 {request.checked.out + request.moved, length});
}

void Receiver::begin_message(int rank, Signature header) {
  RecvState& peer = peers_[rank];
  const std::uint64_t number = peer.messages++;
  const bool is_eager = kind_of_fragment(header) == FragmentKind::eager;
  if (Request* request = take_receive(rank, header.tag())) {
    match(*request, rank, header, number);
    if (is_eager) set_receiving(peer, request);
    return;
  }
  UnexpectedMessage& message = unexpected_[{header.tag(), rank, number}];
  message.header = header;
  if (!is_eager) return;
  message.data.reserve(message_bytes(header));
  peer.buffering = &message;
}

// Returns the receive that it replaces.
Request* Receiver::set_receiving(RecvState& peer, Request* request) {
  eager_matches_ += (request != nullptr ? 1 : 0) - (peer.receiving != nullptr ? 1 : 0);
  return std::exchange(peer.receiving, request);
}

void Receiver::take_eager(int rank, CompletionList& completions) {
  RecvState& peer = peers_[rank];
  if (peer.receiving != nullptr) {
    if (take_into(*peer.receiving)) channels_.complete(*set_receiving(peer, nullptr), completions);
    return;
  }
  std::vector<std::byte>& data = peer.buffering->data;
  const std::size_t bytes = message_bytes(peer.buffering->header);
  const std::size_t had = data.size();
  data.resize(had + channels_.fragment_bytes(rank, bytes - had));
  channels_.take(rank, std::span(data).subspan(had));
  if (data.size() == bytes) peer.buffering = nullptr;
}

void Receiver::take_payload(int rank, CompletionList& completions) {
  RequestList& accepted = peers_[rank].accepted;
  if (accepted.empty()) throw PeerFailed();
  Request& request = *accepted.front();
  if (request.moved == 0) {
    const auto offer = offers_.find({rank, request.number});
    check_header(request, offer->second.header);
    offers_.erase(offer);
  }
  if (take_into(request)) channels_.complete(accepted.pop(), completions);
}

// Returns whether that was the message's last fragment.
bool Receiver::take_into(Request& request) {
  const std::size_t bytes = request.checked.out_bytes;
  const std::size_t length = channels_.fragment_bytes(request.peer, bytes - request.moved);
  channels_.take(request.peer, {request.checked.out + request.moved, length});
  request.moved += length;
  return request.moved == bytes;
}

// Handles a withdrawal. A receive that had matched the message takes another, unless that would
// reorder messages.
void Receiver::drop_message(int rank, Signature withdrawal, CompletionList& completions) {
  if (const auto found = unexpected_.find({withdrawal.tag(), rank, withdrawal.count()});
      found != unexpected_.end()) {
    if (peers_[rank].buffering == &found->second) {
      peers_[rank].buffering = nullptr;
      free_credit(rank, message_bytes(found->second.header));
    }
    unexpected_.erase(found);
    return;
  }
  Request* request = unmatch(rank, withdrawal.count());
  if (request == nullptr) throw PeerFailed();
  if (is_overtaken(*request)) {
    const Diagnosis diagnosis(channels_.transport(),
                              PointToPoint::Pending{header_of(*request), rank});
    const Error error = diagnosis.error(
        ErrorCode::cancelled,
        "{} cancelled its send, and a later receive has the next message with this tag.",
        diagnosis.name_of(rank));
    return channels_.fail(*request, std::make_exception_ptr(error), completions);
  }
  channels_.move(*request, request->call->peer);
  request->state = Request::State::queued;
  request->moved = 0;
  post(*request, completions);
}

Request* Receiver::unmatch(int rank, std::uint64_t number) {
  RecvState& peer = peers_[rank];
  const auto offer = offers_.find({rank, number});
  if (offer == offers_.end()) return set_receiving(peer, nullptr);
  Request& request = *offer->second.request;
  offers_.erase(offer);
  return &(request.state == Request::State::matched ? peer.matched : peer.accepted).remove(request);
}

bool Receiver::is_overtaken(const Request& request) const {
  const int tag = request.call->tag;
  const int source = request.call->peer;
  const int last = source == any_source ? channels_.transport().size() : source;
  return std::any_of(latest_matches_.lower_bound({tag, source}),
                     latest_matches_.upper_bound({tag, last}),
                     [&](const auto& each) { return each.second > request.order; });
}

void Receiver::free_credit(int rank, std::size_t bytes) {
  if (rank == channels_.transport().rank()) return;
  RecvState& peer = peers_[rank];
  peer.credit_freed += credit_for_eager(bytes);
  if (peer.credit_freed - peer.credit_returned < credit_step) return;
  if (!std::exchange(peer.is_owed, true)) ++owed_count_;
}

void Receiver::reply(int rank) {
  RecvState& peer = peers_[rank];
  if (peer.is_owed && channels_.reply(rank, numbered(FragmentKind::credit, peer.credit_freed)))
    forget(rank);
  while (Request* request = peer.matched.front()) {
    if (!channels_.reply(rank, numbered(FragmentKind::acceptance, request->number))) return;
    request->state = Request::State::moving;
    peer.accepted.push(peer.matched.pop());
    post_destination(rank);
  }
}

void Receiver::forget(int rank) {
  RecvState& peer = peers_[rank];
  peer.credit_returned = peer.credit_freed;
  if (std::exchange(peer.is_owed, false)) --owed_count_;
}

}  // namespace shoal::detail
