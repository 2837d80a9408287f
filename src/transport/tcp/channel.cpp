#include "transport/tcp/channel.hpp"

#include <algorithm>

#include "support/thread.hpp"

namespace shoal::detail {
namespace {

// A sender may start a message while it has less credit than this in use. A small message counts as
// a page, which bounds their number.
constexpr std::uint64_t credit_window = std::uint64_t{1} << 20;
constexpr std::uint64_t credit_for(std::size_t bytes) { return std::max<std::size_t>(bytes, 4096); }

// A larger message takes several packets, which TCP acknowledges at once on any connection.
constexpr std::size_t largest_half_duplex = std::size_t{60} << 10;

// A large payload that nobody has asked for stays in the socket for this many polls, within which a
// running call will ask. Then it is buffered, so that it holds up no other channel.
constexpr int polls_before_buffering = 16;

static_assert(all_paths <= std::tuple_size_v<MessageCounts>);

}  // namespace

void TcpChannel::count_copies(PeerConnection& connection) {
  if (const std::uint64_t bytes = connection.take_copied_bytes())
    resources_.copied_bytes.fetch_add(bytes, std::memory_order_relaxed);
}

bool TcpChannel::has_room(int path) {
  if (out_ == nullptr) out_ = resources_.connections.connection_to(peer_, path);
  if (half_duplex_ != nullptr && !half_duplex_->has_backlog()) half_duplex_ = nullptr;
  return out_ != nullptr && out_->is_ready() && !out_->has_backlog() && half_duplex_ == nullptr &&
         sent_ - delivered_ < credit_window;
}

bool TcpChannel::send(const OutgoingMessage& message) {
  const NoCancellation no_cancellation;
  PeerLock lock = resources_.connections.lock(peer_);
  if (!has_room(message.path)) {
    resources_.poller.poll(lock, out_ != nullptr && out_->has_backlog() ? out_ : nullptr);
    if (!has_room(message.path)) return false;
  }
  const std::size_t bytes = bytes_in_pieces(message.pieces);
  PeerConnection* const half_duplex = out_->path == 0 && bytes <= largest_half_duplex
                                          ? resources_.connections.claim_half_duplex(peer_)
                                          : nullptr;
  PeerConnection& connection = half_duplex != nullptr ? *half_duplex : *out_;
  connection.send({Frame::Kind::data, channel_set_, next_sent_++, static_cast<std::uint32_t>(bytes),
                   group_, acknowledged_ = taken_, message.signature},
                  message.pieces, message.is_stable);
  count_copies(connection);
  if (half_duplex == nullptr) {
    queued_until_ = connection.queued();
  } else {
    connection.committed = connection.queued();
    if (connection.has_backlog()) half_duplex_ = &connection;
  }
  sent_ += credit_for(bytes);
  ++counts_.sent.at(connection.path);
  return true;
}

bool TcpChannel::has_handed_over() const {
  return (half_duplex_ == nullptr || !half_duplex_->has_backlog()) &&
         out_->flushed() >= queued_until_;
}

bool TcpChannel::has_unread_send() {
  PeerLock lock = resources_.connections.lock(peer_);
  if (out_ == nullptr) return false;
  if (!has_handed_over()) {
    resources_.poller.poll(lock, out_->has_backlog() ? out_ : nullptr);
    if (!has_handed_over()) return true;
  }
  out_->committed = std::max(out_->committed, queued_until_);
  return false;
}

const ArrivedMessage* TcpChannel::next() const {
  return first_ && first_->sequence == next_taken_ ? &first_->message : nullptr;
}

// The connection on which the next message has begun to arrive, or null.
PeerConnection* TcpChannel::connection_of_next() const {
  for (PeerConnection* connection : arriving_) {
    if (connection->arriving().sequence == next_taken_) return connection;
  }
  return nullptr;
}

bool TcpChannel::may_land(const Frame& frame) const {
  return frame.sequence == next_taken_ && posted_ == frame.signature && frame.bytes != 0 &&
         frame.bytes == bytes_in_pieces(posted_pieces_) && next() == nullptr;
}

void TcpChannel::land(PeerConnection& connection) {
  RecvBuffer& buffer = *connection.buffer;
  buffer.message.has_landed = true;
  buffer.message.payload = static_cast<const std::byte*>(posted_pieces_.front().iov_base);
  connection.receive_into(posted_pieces_, buffer.space());
}

void TcpChannel::post(Signature signature, std::span<const iovec> pieces) {
  const PeerLock lock = resources_.connections.lock(peer_);
  posted_pieces_.assign(pieces.begin(), pieces.end());
  posted_ = signature;
  is_awaited_ = true;
  PeerConnection* const connection = connection_of_next();
  if (connection == nullptr) return;
  connection->hold(0);
  if (may_land(connection->arriving())) land(*connection);
}

// Even a small message comes on the simplex connection if its sender held no half-duplex one, so
// every fourth poll tries the other kind.
PeerConnection* TcpChannel::likely_connection() {
  if (first_) return nullptr;
  if (in_ != nullptr && in_->path != 0 && !in_->is_half_duplex()) return in_;
  return resources_.connections.likely_connection(peer_,
                                                  last_was_small_ != (++empty_polls_ % 4 == 2));
}

const ArrivedMessage* TcpChannel::peek(bool polls) {
  PeerLock lock = resources_.connections.lock(peer_);
  if (const ArrivedMessage* message = next()) return message;
  is_awaited_ = true;
  PeerConnection* const arriving = connection_of_next();
  if (arriving != nullptr) arriving->hold(0);
  if (!polls) return nullptr;
  resources_.poller.poll(lock, arriving != nullptr ? arriving : likely_connection());
  return next();
}

void TcpChannel::take() {
  const PeerLock lock = resources_.connections.lock(peer_);
  std::unique_ptr<RecvBuffer> buffer = std::move(first_);
  first_ = std::move(buffer->next);
  ++next_taken_;
  posted_.reset();
  is_awaited_ = false;
  empty_polls_ = 0;
  taken_ += credit_for(buffer->message.bytes);
  resources_.pool.give_back(std::move(buffer));
  if (taken_ - acknowledged_ >= credit_window / 2) return_credit();
}

void TcpChannel::return_credit() {
  const NoCancellation no_cancellation;
  ConnectionManager& connections = resources_.connections;
  PeerConnection* connection =
      connections.ready_connection(peer_, network_of(in_->path) * max_stripes);
  if (connection == nullptr) connection = connections.connection_to(peer_, 0);
  if (connection == nullptr) return;
  connection->send({Frame::Kind::credit, channel_set_, 0, 0, group_, acknowledged_ = taken_});
}

void TcpChannel::on_header(PeerConnection& connection, const Frame& frame) {
  delivered_ = std::clamp(frame.taken, delivered_, sent_);
  if (frame.kind != Frame::Kind::data) return;
  // A peer must respect its credit. The slack is for a later message that has overtaken this one.
  if (received_ - taken_ >= credit_window + Frame::largest_data) return connection.close();
  received_ += credit_for(frame.bytes);
  const bool lands = may_land(frame) && connection_of_next() == nullptr;
  connection.buffer = resources_.pool.take(lands ? 0 : frame.bytes);
  RecvBuffer& buffer = *connection.buffer;
  buffer.message = {frame.signature, frame.bytes, buffer.space()};
  buffer.sequence = frame.sequence;
  arriving_.push_back(&connection);
  connection.channel = this;
  if (lands) return land(connection);
  connection.receive_into(buffer.space());
  const bool is_asked_for = is_awaited_ && frame.sequence == next_taken_;
  if (!is_asked_for && frame.bytes > FrameStream::read_ahead)
    connection.hold(polls_before_buffering);
}

void TcpChannel::on_payload(PeerConnection& connection, const Frame& frame) {
  std::erase(arriving_, &connection);
  connection.channel = nullptr;
  count_copies(connection);
  ++counts_.arrived.at(connection.path);
  in_ = &connection;
  last_was_small_ = frame.bytes <= largest_half_duplex;
  insert(std::move(connection.buffer));
}

void TcpChannel::insert(std::unique_ptr<RecvBuffer> buffer) {
  const auto precedes = [&](const RecvBuffer& other) {
    return static_cast<std::int16_t>(buffer->sequence - other.sequence) < 0;
  };
  std::unique_ptr<RecvBuffer>* link = first_ && !precedes(*last_) ? &last_->next : &first_;
  while (*link && !precedes(**link)) link = &(*link)->next;
  if (!*link) last_ = buffer.get();
  buffer->next = std::move(*link);
  *link = std::move(buffer);
}

// A frame that has begun must be finished, since other groups' frames follow it.
void TcpChannel::withdraw() {
  posted_.reset();
  for (PeerConnection* connection : arriving_) {
    if (connection->buffer->message.has_landed) connection->drop_payload();
  }
  const bool is_queued = out_ != nullptr && out_->flushed() < queued_until_;
  for (PeerConnection* connection : {is_queued ? out_ : nullptr, half_duplex_}) {
    try {
      if (connection != nullptr) connection->copy_backlog();
    } catch (const std::bad_alloc&) {
      // The connection has closed itself.
    }
  }
}

void TcpChannel::detach() {
  withdraw();
  for (PeerConnection* connection : arriving_) {
    connection->drop_payload();
    connection->buffer.reset();
    connection->channel = nullptr;
  }
  arriving_.clear();
}

}  // namespace shoal::detail
