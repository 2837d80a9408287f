#include "transport/net/connection_manager.hpp"

#include <sys/eventfd.h>
#include <sys/resource.h>

#include <algorithm>
#include <thread>

#include "base/fail.hpp"

namespace shoal::detail {
namespace {

// A peer drops a handshake when it has too many unauthenticated connections, or is just ending.
constexpr int max_failed_handshakes = 8;
// A lack of descriptors may pass, so it is an error only after about a second.
constexpr std::chrono::milliseconds redial_period(200);
constexpr int max_rejections = 4;
// Ranks add half-duplex connections once this many messages have gone each way.
constexpr std::uint64_t messages_before_half_duplex = 8;

}  // namespace

Descriptor ConnectionManager::any_descriptor() { return Descriptor(eventfd(0, EFD_CLOEXEC)); }

// A new descriptor gets the lowest free number, which shows roughly how many are in use.
bool ConnectionManager::has_descriptors_to_spare() {
  rlimit limit{};
  const Descriptor lowest = any_descriptor();
  return lowest && getrlimit(RLIMIT_NOFILE, &limit) == 0 &&
         static_cast<rlim_t>(lowest.get()) < limit.rlim_cur / 4;
}

bool can_lock_by(std::mutex& mutex, Clock::time_point deadline) {
  for (; !mutex.try_lock(); std::this_thread::yield()) {
    if (Clock::now() > deadline) return false;
  }
  mutex.unlock();
  return true;
}

ConnectionManager::ConnectionManager(std::unique_ptr<NetBackend> backend, int rank, Key key,
                                     Addresses addresses, Seconds keep_alive,
                                     FrameHandler<PeerConnection>& handler)
    : backend_(std::move(backend)),
      rank_(rank),
      key_(key),
      addresses_(std::move(addresses)),
      keep_alive_(keep_alive),
      handler_(handler),
      peers_(addresses_.size()),
      spare_descriptor_(any_descriptor()) {}

PeerLock ConnectionManager::take(std::mutex& mutex, IfBusy if_busy) {
  return if_busy == IfBusy::wait ? PeerLock(mutex) : PeerLock(mutex, std::try_to_lock);
}

bool ConnectionManager::can_lock(Clock::time_point deadline) {
  const auto is_free = [&](PeerState& peer) { return can_lock_by(peer.mutex, deadline); };
  return can_lock_by(acceptor_mutex_, deadline) && std::ranges::all_of(peers_, is_free);
}

StreamTag ConnectionManager::next_tag(int peer) const {
  return peer_tag | peers_[peer].connections.size() << 32 | static_cast<StreamTag>(peer);
}

std::unique_ptr<ByteStream> ConnectionManager::dial_stream(int peer, int path) {
  const int network = network_of(path);
  return backend_->dial(network, addresses_[peer].at(network));
}

void ConnectionManager::dial_close_notice(PeerConnection& connection, int peer) {
  connection.attach(dial_stream(peer, 0));
  connection.handshake = Handshake::close_notice(key_, rank_, peer);
}

// The handshake may dial again or presume the peer dead, so it is left to `progress_all`.
void ConnectionManager::connect(PeerConnection& connection) {
  connection.handshake = Handshake::dial(key_, rank_, connection.peer, connection.path);
  std::unique_ptr<ByteStream> stream = dial_stream(connection.peer, connection.path);
  stream->watch_writable(true);
  stream->report_as(connection.tag);
  connection.attach(std::move(stream));
  connection.awaits_redial = false;
}

PeerConnection& ConnectionManager::dial(int peer, int path) {
  auto made = std::make_unique<PeerConnection>();
  PeerConnection& connection = *made;
  connection.tag = next_tag(peer);
  connection.peer = peer;
  connection.path = path;
  connection.dialled = true;
  connect(connection);
  peers_[peer].connections.push_back(std::move(made));
  return connection;
}

PeerConnection* ConnectionManager::connection_to(int peer, int path) {
  if (has_ended(peer)) return nullptr;
  PeerConnection*& connection = peers_[peer].out.at(path);
  if (connection == nullptr) {
    connection = &dial(peer, path);
    if (path == 0) peers_[peer].is_connected = true;
  }
  connection->is_optional = false;
  return connection;
}

void ConnectionManager::send_optional(int peer, const Frame& frame, const void* payload) {
  if (has_ended(peer)) return;
  PeerConnection* connection = peers_[peer].out[0];
  if (connection == nullptr) {
    if (!has_descriptors_to_spare()) return;
    connection = connection_to(peer, 0);
    connection->is_optional = true;
  }
  // Otherwise the peer has yet to accept the connection, and frames would pile up.
  if (!connection->has_backlog() || connection->is_started()) connection->send(frame, payload);
}

PeerConnection* ConnectionManager::ready_connection(int peer, int path) const {
  PeerConnection* const connection = peers_[peer].out.at(path);
  return connection != nullptr && connection->is_ready() ? connection : nullptr;
}

PeerConnection* ConnectionManager::claim_half_duplex(int peer) {
  PeerState& remote = peers_[peer];
  if (!remote.half_duplex_out.empty()) {
    PeerConnection* const connection = remote.half_duplex_out.front();
    remote.half_duplex_in.push_back(connection);
    remote.half_duplex_out.erase(remote.half_duplex_out.begin());
    return connection;
  }
  if (std::min(++remote.simplex_sends, remote.messages_in) < messages_before_half_duplex ||
      std::exchange(remote.tried_half_duplex, true)) {
    return nullptr;
  }
  try {
    if (has_descriptors_to_spare()) connection_to(peer, max_paths + (rank_ < peer ? 0 : 1));
  } catch (const Error&) {
    // The simplex connection will do.
  }
  return nullptr;
}

PeerConnection* ConnectionManager::likely_connection(int peer, bool is_small) const {
  const PeerState& remote = peers_[peer];
  return is_small && !remote.half_duplex_in.empty() ? remote.half_duplex_in.front() : remote.in;
}

// Only rejections during a wait count, since an earlier shortage may have passed.
void ConnectionManager::check_descriptors(int peer, Clock::duration waited) const {
  if (has_ended(peer) || waited < max_rejections * redial_period) return;
  const PeerState& remote = peers_[peer];
  const auto is_rejected = [](const auto& each) { return each->rejections > max_rejections; };
  const bool theirs = std::ranges::any_of(remote.connections, is_rejected);
  const bool ours =
      rejections_ > max_rejections && remote.in == nullptr && ready_connection(peer, 0) != nullptr;
  if (!theirs && !ours) return;
  fail(ErrorCode::system,
       "rank {} of the job cannot accept a connection from rank {}: it has too many open files. "
       "Raise its limit with `ulimit -n`.",
       theirs ? peer : rank_, theirs ? rank_ : peer);
}

void ConnectionManager::redial_later(PeerConnection& connection) {
  connection.awaits_redial = true;
  peers_[connection.peer].has_redials = true;
  has_redials_ = true;
}

void ConnectionManager::redial_if_due(IfBusy if_busy) try {
  const Clock::time_point now = Clock::now();
  if (now < next_redial_.load()) return;
  next_redial_ = now + redial_period;
  has_redials_ = false;
  for (PeerState& peer : peers_) {
    if (!peer.has_redials) continue;
    const PeerLock lock = take(peer.mutex, if_busy);
    if (!lock) {
      has_redials_ = true;
      continue;
    }
    for (const auto& connection : peer.connections) {
      if (connection->awaits_redial && !has_ended(connection->peer)) connect(*connection);
    }
    peer.has_redials = false;
  }
} catch (...) {
  has_redials_ = true;
  throw;
}

void ConnectionManager::on_dialer_handshake(PeerConnection& connection) {
  const bool decided = connection.handshake->state() == Handshake::State::decided;
  if (connection.is_open() && connection.handshake->state() == Handshake::State::waiting) return;
  const Reply::Status verdict = connection.handshake->verdict();
  const StreamState state = connection.stream()->state;
  PeerState& peer = peers_[connection.peer];
  if (decided && verdict == Reply::Status::admitted && &connection != peer.liveness_check) {
    connection.handshake.reset();
    connection.rejections = 0;
    connection.start();
    if (connection.is_half_duplex()) return peer.half_duplex_out.push_back(&connection);
    if (!connection.has_backlog()) connection.send({.kind = Frame::Kind::connected});
    return;
  }
  connection.release();
  if (connection.is_half_duplex()) return;
  if (connection.is_optional && !decided && state != StreamState::refused) {
    peer.out[0] = nullptr;
    peer.is_connected = false;
    return;
  }
  if (decided) {
    // After a reset, any answer means that the peer lives and that frames may have been lost.
    if (verdict != Reply::Status::no_descriptor || &connection == peer.liveness_check)
      return presume_dead(connection.peer, StreamState::reset, connection.path);
    ++connection.rejections;
    return redial_later(connection);
  }
  if (state == StreamState::refused)
    return record_end(connection.peer, Evidence::refusal, state, connection.path);
  if (state == StreamState::silent || state == StreamState::blocked)
    return presume_dead(connection.peer, state, connection.path);
  if (has_ended(connection.peer) && &connection != peer.liveness_check) return;
  if (++connection.failed_handshakes == max_failed_handshakes)
    return presume_dead(connection.peer, StreamState::invalid, connection.path);
  // In case no descriptor is free now.
  redial_later(connection);
  connect(connection);
}

void ConnectionManager::on_header(FrameStream& source, const Frame& frame) {
  auto& connection = static_cast<PeerConnection&>(source);
  connection.has_received = true;
  const auto& readable = peers_[connection.peer].half_duplex_in;
  const bool is_allowed =
      connection.is_half_duplex()
          ? frame.kind == Frame::Kind::data && std::ranges::count(readable, &connection) != 0
          : !connection.dialled;
  if (is_allowed) return handler_.on_header(connection, frame);
  connection.close();
}

void ConnectionManager::on_frame(FrameStream& source, const Frame& frame) {
  auto& connection = static_cast<PeerConnection&>(source);
  PeerState& peer = peers_[connection.peer];
  if (frame.kind == Frame::Kind::connected) return;
  if (frame.kind == Frame::Kind::close) {
    peer.leaving = true;
    return;
  }
  if (frame.kind == Frame::Kind::data) ++peer.messages_in;
  if (connection.is_half_duplex()) {
    std::erase(peer.half_duplex_in, &connection);
    peer.half_duplex_out.push_back(&connection);
  }
  handler_.on_frame(connection, frame);
}

bool ConnectionManager::progress(PeerConnection& connection) {
  if (connection.stream() == nullptr) return false;
  bool moved = false;
  if (connection.handshake) [[unlikely]] {
    moved = connection.advance_handshake();
    on_dialer_handshake(connection);
    if (!connection.is_started()) return moved;
  }
  if (connection.flush()) return true;
  try {
    if (connection.receive(*this)) moved = peers_[connection.peer].has_new_input = true;
  } catch (...) {
    // The parser's position is lost, and going on could deliver a message twice.
    connection.close();
    on_closed(connection);
    throw;
  }
  if (connection.is_open()) return moved;
  on_closed(connection);
  return true;
}

bool ConnectionManager::progress_all(IfBusy if_busy) {
  std::array<StreamTag, 64> ready;
  std::size_t incoming = 0;
  bool moved = false;
  for (const StreamTag tag : std::span(ready).first(backend_->poll(ready))) {
    if ((tag & peer_tag) == 0) {
      ready.at(incoming++) = tag;
      continue;
    }
    PeerState& peer = peers_[static_cast<std::uint32_t>(tag)];
    const std::size_t index = (tag & ~peer_tag) >> 32;
    const PeerLock lock = take(peer.mutex, if_busy);
    if (lock && index < peer.connections.size()) moved |= progress(*peer.connections[index]);
  }
  // These come last, so that a rank with no spare descriptor still answers its connected peers.
  if (incoming != 0) moved |= progress_incoming(std::span(ready).first(incoming), if_busy);
  if (has_redials_) redial_if_due(if_busy);
  return moved;
}

void ConnectionManager::mark_final_output() {
  for (PeerState& peer : peers_) {
    const PeerLock lock(peer.mutex);
    for (const auto& connection : peer.connections) connection->final_output = connection->queued();
  }
}

ConnectionManager::Undelivered ConnectionManager::undelivered() {
  Undelivered bytes;
  for (PeerState& peer : peers_) {
    const PeerLock lock(peer.mutex);
    for (const auto& each : peer.connections) {
      if (!each->is_open() || has_ended(each->peer)) continue;
      const std::uint64_t unacknowledged =
          each->is_started() ? each->stream()->unacknowledged() : 0;
      const std::uint64_t delivered = each->flushed() - std::min(each->flushed(), unacknowledged);
      bytes.committed += each->committed - std::min(each->committed, delivered);
      bytes.all += std::max({each->final_output, each->committed, delivered}) - delivered;
    }
  }
  return bytes;
}

}  // namespace shoal::detail
