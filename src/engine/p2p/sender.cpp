#include "engine/p2p/sender.hpp"

namespace shoal::detail {

Sender::Sender(TransferChannels& channels)
    : channels_(channels), peers_(channels.transport().size()), offered_(channels.pool()) {}

void Sender::add(Request& request) {
  channels_.open(request, request.call->peer);
  peers_[request.peer].queued.push(request);
}

bool Sender::advance(int rank, CompletionList& completions) {
  const SendState& peer = peers_[rank];
  if (peer.offers != 0) read_replies(rank);
  for (unsigned count = 0; count < fragments_per_poll; ++count) {
    const Outcome outcome = step(rank, completions);
    if (outcome == Outcome::moved) continue;
    return outcome != Outcome::no_room || (peer.queued.empty() && !owes(rank));
  }
  return true;
}

// A withdrawal goes first, so that the receiver hears of it before any later message.
Sender::Outcome Sender::step(int rank, CompletionList& completions) {
  SendState& peer = peers_[rank];
  if (owes(rank)) {
    if (!channels_.send(rank, peer.withdrawals.front())) return Outcome::no_room;
    peer.withdrawals.pop_front();
    --withdrawal_count_;
    return Outcome::moved;
  }
  if (Request* request = peer.queued.front()) {
    if (request->state == Request::State::queued) return begin(*request);
    return send_next(*request, peer.queued, FragmentKind::eager, completions);
  }
  if (peer.accepted.empty()) return Outcome::nothing_to_do;
  return send_next(*peer.accepted.front(), peer.accepted, FragmentKind::payload, completions);
}

Sender::Outcome Sender::begin(Request& request) {
  SendState& peer = peers_[request.peer];
  request.number = peer.messages;
  if (may_send_eagerly(request)) {
    if (!post_fragment(request, FragmentKind::eager)) return Outcome::no_room;
    peer.credit_used += credit_for_eager(request.checked.in_bytes);
  } else {
    if (!channels_.send(request.peer, header_of(request, FragmentKind::offer)))
      return Outcome::no_room;
    request.state = Request::State::offered;
    offered_.emplace(std::pair(request.peer, request.number), &peer.queued.pop());
    ++peer.offers;
  }
  ++peer.messages;
  return Outcome::moved;
}

bool Sender::may_send_eagerly(const Request& request) {
  const GroupTransport& transport = channels_.transport();
  // A blocking send to ourselves could never meet its receive.
  if (request.peer == transport.rank()) return true;
  if (request.checked.in_bytes > max_eager_bytes) return false;
  const SendState& peer = peers_[request.peer];
  const auto has_credit = [&] {
    return peer.credit_used + credit_for_eager(request.checked.in_bytes) <=
           peer.credit_returned + eager_credit;
  };
  if (has_credit()) return true;
  if (transport.is_remote(request.peer)) transport.net()->messages().poll();
  read_replies(request.peer);
  return has_credit();
}

// `kind` is `eager` or `payload`. Even an empty message has one fragment.
bool Sender::post_fragment(Request& request, FragmentKind kind) {
  const std::size_t bytes = request.checked.in_bytes;
  const std::size_t length = channels_.fragment_bytes(request.peer, bytes - request.moved);
  const bool is_eager = kind == FragmentKind::eager;
  if (!channels_.send(request.peer, is_eager ? header_of(request) : numbered(kind, request.number),
                      {request.checked.in + request.moved, length},
                      !is_eager && bytes > max_eager_bytes)) {
    return false;
  }
  request.moved += length;
  request.is_posted = request.moved == bytes;
  if (is_eager)
    request.state = request.is_posted ? Request::State::moving : Request::State::partial;
  return true;
}

Sender::Outcome Sender::send_next(Request& request, RequestList& list, FragmentKind kind,
                                  CompletionList& completions) {
  if (!request.is_posted) return post_fragment(request, kind) ? Outcome::moved : Outcome::no_room;
  // On one host an eager message has been copied, and need not wait for a zero-copy one to be read.
  const bool is_copied =
      kind == FragmentKind::eager && !channels_.transport().is_remote(request.peer);
  if (!is_copied && !channels_.has_released(request.peer)) return Outcome::nothing_to_do;
  channels_.complete(list.remove(request), completions);
  return Outcome::moved;
}

void Sender::read_replies(int rank) {
  SendState& peer = peers_[rank];
  while (const auto reply = channels_.take_reply(rank)) {
    if (kind_of_fragment(*reply) == FragmentKind::credit) {
      peer.credit_returned = reply->count();
      continue;
    }
    // The offer is missing if the acceptance has crossed our withdrawal.
    const auto offer = offered_.find({rank, reply->count()});
    if (offer == offered_.end()) continue;
    offer->second->state = Request::State::moving;
    peer.accepted.push(*offer->second);
    offered_.erase(offer);
    --peer.offers;
  }
}

void Sender::withdraw(Request& request) {
  SendState& peer = peers_[request.peer];
  if (request.state != Request::State::queued) {
    peer.withdrawals.push_back(
        numbered(FragmentKind::withdrawal, request.number, request.call->tag));
    ++withdrawal_count_;
  }
  if (request.state == Request::State::offered) {
    offered_.erase({request.peer, request.number});
    --peer.offers;
  } else {
    peer.queued.remove(request);
  }
}

void Sender::forget(int rank) {
  withdrawal_count_ -= peers_[rank].withdrawals.size();
  peers_[rank].withdrawals.clear();
}

}  // namespace shoal::detail
