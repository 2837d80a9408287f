#include "transport/ucx/channel_state.hpp"

#include <algorithm>
#include <cstring>

#include "base/fail.hpp"

namespace shoal::detail::ucx {
namespace {

using Kind = Header::Kind;

// A sender may start a message while it has less credit than this in use.
constexpr std::uint64_t credit_window = std::uint64_t{1} << 20;
// A small message counts as a page, which bounds their number.
constexpr std::uint64_t least_credit = 4096;
// A deferred message takes no memory while it waits, so its credit only bounds their number.
constexpr std::uint64_t deferred_credit = credit_window / 16;
constexpr std::size_t max_parts = largest_message / rendezvous_bytes;
// The engine completes a point-to-point send of up to 64 KiB without its receiver.
constexpr std::size_t largest_unmatched_send = std::size_t{65} << 10;

constexpr std::uint64_t credit_for(Kind kind, std::size_t bytes) {
  return kind == Kind::deferred ? deferred_credit : std::max<std::uint64_t>(bytes, least_credit);
}

std::byte* start_of(const iovec& piece) { return static_cast<std::byte*>(piece.iov_base); }

// UCX does RDMA only on contiguous memory, so each run of adjacent pieces is a rendezvous.
std::vector<iovec> contiguous_runs(std::span<const iovec> pieces) {
  std::vector<iovec> runs;
  for (const iovec& piece : pieces) {
    if (!runs.empty() && start_of(runs.back()) + runs.back().iov_len == piece.iov_base) {
      runs.back().iov_len += piece.iov_len;
    } else if (piece.iov_len != 0) {
      runs.push_back(piece);
    }
  }
  return runs;
}

}  // namespace

bool ChannelState::send(const OutgoingMessage& message) {
  if (is_withdrawn_ || credit_sent_ - peer_status_.taken >= credit_window) return false;
  const std::size_t bytes = bytes_in_pieces(message.pieces);
  if (bytes > largest_message)
    fail(ErrorCode::unsupported, "a message of {} bytes is too long for UCX's channels.", bytes);
  Outgoing outgoing{Kind::eager, message.signature, bytes, {}, {}};
  if (bytes >= rendezvous_bytes) {
    outgoing.kind = Kind::buffered;
    if (message.is_stable) outgoing.parts = contiguous_runs(message.pieces);
  }
  if (outgoing.parts.empty() || outgoing.parts.size() > max_parts) {
    outgoing.copy = buffers_.pool.take(bytes);
    std::byte* end = outgoing.copy.get();
    for (const iovec& piece : message.pieces)
      end = std::copy_n(start_of(piece), piece.iov_len, end);
    outgoing.parts.assign(1, {outgoing.copy.get(), bytes});
    buffers_.copied_bytes += bytes;
  } else if (bytes > largest_unmatched_send || !is_point_to_point(message.signature.collective())) {
    outgoing.kind = Kind::deferred;
  }
  outbox_.push_back(std::move(outgoing));
  credit_sent_ += credit_for(outbox_.back().kind, bytes);
  return true;
}

// A peer may take a message and end before its answer leaves, so then reading is all that counts.
bool ChannelState::has_unread_send(bool has_peer_ended) const {
  const auto is_unread = [](const Outgoing& each) {
    return !each.was_read || each.parts_in_flight != 0;
  };
  return has_peer_ended ? std::ranges::any_of(outbox_, is_unread) : !outbox_.empty();
}

void ChannelState::post(Signature signature, std::span<const iovec> pieces) {
  if (is_withdrawn_) return;
  posted_signature_ = signature;
  posted_ = contiguous_runs(pieces);
  is_next_wanted_ = true;
  may_fetch_ |= !inbox_.empty() && !inbox_.front().unfetched.empty();
}

const ArrivedMessage* ChannelState::peek() {
  if (next_taken_ < status_.arrived) return &inbox_.front().message;
  is_next_wanted_ = true;
  may_fetch_ |= !inbox_.empty() && !inbox_.front().unfetched.empty();
  return nullptr;
}

void ChannelState::take() {
  const std::uint64_t credit = credit_for(inbox_.front().kind, inbox_.front().message.bytes);
  inbox_.pop_front();
  ++next_taken_;
  posted_.clear();
  is_next_wanted_ = false;
  credit_held_ -= credit;
  status_.taken += credit;
  owes_status_ |= status_.taken - credit_reported_ >= credit_window / 2;
}

std::optional<Signature> ChannelState::next_signature() const {
  if (inbox_.empty() || !inbox_.front().is_announced()) return std::nullopt;
  return inbox_.front().message.signature;
}

void ChannelState::on_status(const ChannelStatus& status) {
  peer_status_.confirmed = std::max(peer_status_.confirmed, status.confirmed);
  peer_status_.arrived = std::clamp(status.arrived, peer_status_.arrived, next_sent());
  peer_status_.taken = std::clamp(status.taken, peer_status_.taken, credit_sent_);
  advance_outbox();
}

// Null if the header oversteps the sender's credit, or does not fit the message's other parts.
ChannelState::Incoming* ChannelState::admit(const Header& header, std::size_t bytes) {
  const std::uint64_t index = header.sequence - next_taken_;
  if (index >= credit_window / least_credit || header.kind > Kind::deferred ||
      header.bytes > largest_message || bytes > header.bytes ||
      header.offset > header.bytes - bytes ||
      (header.is_rendezvous() ? bytes == 0 : bytes != header.bytes)) {
    return nullptr;
  }
  if (index >= inbox_.size()) inbox_.resize(index + 1);
  Incoming& incoming = inbox_[index];
  if (!incoming.is_announced()) {
    // The slack is for a later message that has overtaken this one.
    if (credit_held_ >= credit_window + largest_message) return nullptr;
    credit_held_ += credit_for(header.kind, header.bytes);
    incoming.kind = header.kind;
    incoming.message = {header.signature, header.bytes};
  }
  if (incoming.kind != header.kind || incoming.message.bytes != header.bytes ||
      incoming.message.signature != header.signature ||
      bytes > header.bytes - incoming.announced_bytes || incoming.unfetched.size() == max_parts) {
    return nullptr;
  }
  incoming.announced_bytes += bytes;
  return &incoming;
}

// Where a part belongs. The first part to be placed decides between the posted pieces and the pool.
std::span<const iovec> ChannelState::destination(Incoming& incoming, const Header& header,
                                                 std::size_t bytes) {
  ArrivedMessage& message = incoming.message;
  if (message.payload == nullptr) {
    message.has_landed = header.sequence == next_taken_ && !posted_.empty() &&
                         message.signature == posted_signature_ &&
                         message.bytes == bytes_in_pieces(posted_);
    if (!message.has_landed) incoming.buffer = buffers_.pool.take(message.bytes);
    message.payload = message.has_landed ? start_of(posted_.front()) : incoming.buffer.get();
  }
  destination_.clear();
  const iovec pooled{incoming.buffer.get(), message.bytes};
  std::size_t skip = header.offset;
  for (const iovec& piece :
       message.has_landed ? std::span<const iovec>(posted_) : std::span(&pooled, 1)) {
    const std::size_t skipped = std::min(skip, piece.iov_len);
    const std::size_t length = std::min(bytes, piece.iov_len - skipped);
    if (length != 0) destination_.push_back({start_of(piece) + skipped, length});
    skip -= skipped;
    bytes -= length;
  }
  return destination_;
}

ChannelState::Verdict ChannelState::on_message(const Header& header, Payload payload) {
  on_status(header.status);
  Verdict verdict = Verdict::done;
  if (!header.has_payload() || is_withdrawn_ || header.sequence < status_.arrived) {
    // A message that comes again shows that its sender has missed a status.
    owes_status_ |= header.kind != Kind::status;
  } else if (Incoming* const incoming = admit(header, payload.bytes); incoming == nullptr) {
    return Verdict::invalid;
  } else if (header.is_rendezvous()) {
    incoming->unfetched.push_back({header, payload});
    may_fetch_ = true;
    verdict = Verdict::kept;
  } else {
    const auto* source = static_cast<const std::byte*>(payload.data);
    for (const iovec& piece : destination(*incoming, header, payload.bytes)) {
      std::memcpy(piece.iov_base, source, piece.iov_len);
      source += piece.iov_len;
    }
    incoming->received_bytes = payload.bytes;
    buffers_.copied_bytes += payload.bytes;
  }
  advance_inbox();
  return verdict;
}

void ChannelState::on_finished(const Operation& operation) {
  if (is_withdrawn_ || !operation.header.is_rendezvous()) return;
  if (operation.kind == Operation::Kind::receive) {
    inbox_.at(operation.header.sequence - next_taken_).received_bytes +=
        bytes_in_pieces(operation.pieces);
    return advance_inbox();
  }
  Outgoing& outgoing = outbox_.at(operation.header.sequence - first_sent_);
  outgoing.was_read |= --outgoing.parts_in_flight == 0;
  advance_outbox();
}

void ChannelState::advance_outbox() {
  for (; status_.confirmed < next_submitted_; ++status_.confirmed) {
    const Outgoing& outgoing = outbox_[status_.confirmed - first_sent_];
    if (outgoing.parts_in_flight != 0) break;
    owes_status_ |= outgoing.kind != Kind::eager;
  }
  for (; first_sent_ < peer_status_.arrived && !outbox_.empty() &&
         outbox_.front().parts_in_flight == 0;
       ++first_sent_) {
    outbox_.pop_front();
  }
  next_submitted_ = std::max(next_submitted_, first_sent_);
  status_.confirmed = std::max(status_.confirmed, first_sent_);
}

void ChannelState::advance_inbox() {
  for (; status_.arrived < end_of_inbox(); ++status_.arrived) {
    const Incoming& incoming = inbox_[status_.arrived - next_taken_];
    const bool is_confirmed =
        incoming.kind == Kind::eager || status_.arrived < peer_status_.confirmed;
    if (!incoming.is_announced() || !is_confirmed ||
        incoming.received_bytes != incoming.message.bytes) {
      break;
    }
    owes_status_ = true;
  }
}

void ChannelState::fetch(Worker& worker) {
  for (std::uint64_t sequence = status_.arrived; sequence < end_of_inbox(); ++sequence) {
    Incoming& incoming = inbox_[sequence - next_taken_];
    if (incoming.kind == Kind::deferred && !(sequence == next_taken_ && is_next_wanted_)) continue;
    for (; !incoming.unfetched.empty(); incoming.unfetched.pop_back()) {
      const auto& [header, payload] = incoming.unfetched.back();
      const std::span<const iovec> pieces = destination(incoming, header, payload.bytes);
      worker.receive(peer_, header, payload.data, pieces, incoming.buffer);
    }
  }
  may_fetch_ = false;
}

void ChannelState::pump(Worker& worker, Header header) {
  if (may_fetch_) fetch(worker);
  header.group = group_;
  header.channel_set = static_cast<std::uint16_t>(channel_set_);
  header.status = status_;
  const auto submit = [&](iovec piece, const Buffer& buffer) {
    worker.send(peer_, header, piece, buffer);
    credit_reported_ = status_.taken;
    owes_status_ = false;
  };
  for (; next_submitted_ != next_sent(); ++next_submitted_) {
    Outgoing& outgoing = outbox_[next_submitted_ - first_sent_];
    header.kind = outgoing.kind;
    header.sequence = next_submitted_;
    header.signature = outgoing.signature;
    header.bytes = static_cast<std::uint32_t>(outgoing.bytes);
    header.offset = 0;
    outgoing.parts_in_flight = header.is_rendezvous() ? outgoing.parts.size() : 0;
    outgoing.was_read |= !header.is_rendezvous();
    for (const iovec& part : outgoing.parts) {
      submit(part, outgoing.copy);
      header.offset += static_cast<std::uint32_t>(part.iov_len);
    }
  }
  if (!owes_status_ && !needs_status_) return;
  header.kind = std::exchange(needs_status_, false) ? Kind::query : Kind::status;
  submit({}, {});
}

void ChannelState::discard_descriptors(Worker* worker) {
  for (Incoming& incoming : inbox_) {
    for (const Rendezvous& each : std::exchange(incoming.unfetched, {})) {
      if (worker != nullptr) worker->discard(each.payload.data);
    }
  }
}

void ChannelState::drop_incomplete() {
  for (; end_of_inbox() > status_.arrived; inbox_.pop_back()) {
    const Incoming& last = inbox_.back();
    if (last.is_announced()) credit_held_ -= credit_for(last.kind, last.message.bytes);
  }
  may_fetch_ = false;
}

void ChannelState::rewind() {
  drop_incomplete();
  peer_status_.confirmed = 0;
  for (Outgoing& outgoing : outbox_) outgoing.parts_in_flight = 0;
  next_submitted_ = status_.confirmed = first_sent_;
  advance_outbox();
  // The status that returned this credit may have been lost.
  needs_status_ = !is_withdrawn_ && credit_sent_ - peer_status_.taken >= credit_window;
}

void ChannelState::withdraw() {
  is_withdrawn_ = true;
  drop_incomplete();
  posted_.clear();
  // The peer's counts are clamped to these, so a late status changes nothing.
  outbox_.clear();
  next_submitted_ = status_.confirmed = peer_status_.arrived = first_sent_;
  needs_status_ = false;
}

}  // namespace shoal::detail::ucx
