#include "transport/net/connection_manager.hpp"

#include <sys/eventfd.h>
#include <sys/resource.h>

#include <algorithm>
#include <thread>

#include "base/fail.hpp"

namespace shoal::detail {
namespace {

// Beyond this many and all that our peers could make, the oldest unauthenticated one is dropped.
constexpr std::size_t max_unauthenticated = 64;
constexpr int max_accepts_at_once = 64;
// A peer drops a handshake when it has too many unauthenticated connections, or is just ending.
constexpr int max_failed_handshakes = 8;
// A lack of descriptors may pass, so it is an error only after about a second.
constexpr std::chrono::milliseconds redial_period(200);
constexpr int max_rejections = 4;
// Ranks add half-duplex connections once this many messages have gone each way.
constexpr std::uint64_t messages_before_half_duplex = 8;

Descriptor any_descriptor() { return Descriptor(eventfd(0, EFD_CLOEXEC)); }

// A new descriptor gets the lowest free number, which shows roughly how many are in use.
bool has_descriptors_to_spare() {
  rlimit limit{};
  const Descriptor lowest = any_descriptor();
  return lowest && getrlimit(RLIMIT_NOFILE, &limit) == 0 &&
         static_cast<rlim_t>(lowest.get()) < limit.rlim_cur / 4;
}

}  // namespace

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
  connection.attach(dial_stream(connection.peer, connection.path));
  connection.stream()->watch_writable(true);
}

PeerConnection& ConnectionManager::dial(int peer, int path) {
  std::list<PeerConnection> made(1);
  PeerConnection& connection = made.front();
  connection.peer = peer;
  connection.path = path;
  connection.dialled = true;
  connect(connection);
  peers_[peer].connections.push_back(&connection);
  peer_connections_.splice(peer_connections_.end(), made);
  return connection;
}

PeerConnection* ConnectionManager::connection_to(int peer, int path) {
  if (has_ended(peer)) return nullptr;
  PeerConnection*& connection = peers_[peer].out.at(path);
  if (connection != nullptr) return connection;
  connection = &dial(peer, path);
  if (path == 0) peers_[peer].is_connected = true;
  return connection;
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
    if (backend_->gains_by_half_duplex() && has_descriptors_to_spare())
      connection_to(peer, max_paths + (rank_ < peer ? 0 : 1));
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
  const auto is_rejected = [](const auto* each) { return each->rejections > max_rejections; };
  const bool theirs = std::ranges::any_of(remote.connections, is_rejected);
  const bool ours =
      rejections_ > max_rejections && remote.in == nullptr && ready_connection(peer, 0) != nullptr;
  if (!theirs && !ours) return;
  fail(ErrorCode::system,
       "rank {} of the job cannot accept a connection from rank {}: it has too many open files. "
       "Raise its limit with `ulimit -n`.",
       theirs ? peer : rank_, theirs ? rank_ : peer);
}

void ConnectionManager::redial_if_due() {
  const Clock::time_point now = Clock::now();
  if (now < next_redial_) return;
  next_redial_ = now + redial_period;
  for (; !to_redial_.empty(); to_redial_.pop_back()) {
    if (!has_ended(to_redial_.back()->peer)) connect(*to_redial_.back());
  }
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
  if (decided) {
    // After a reset, any answer means that the peer lives and that frames may have been lost.
    if (verdict != Reply::Status::no_descriptor || &connection == peer.liveness_check)
      return presume_dead(connection.peer, StreamState::reset, connection.path);
    ++connection.rejections;
    return to_redial_.push_back(&connection);
  }
  if (state == StreamState::refused)
    return record_end(connection.peer, Evidence::refusal, state, connection.path);
  if (state == StreamState::silent || state == StreamState::blocked)
    return presume_dead(connection.peer, state, connection.path);
  if (has_ended(connection.peer) && &connection != peer.liveness_check) return;
  if (++connection.failed_handshakes == max_failed_handshakes)
    return presume_dead(connection.peer, StreamState::invalid, connection.path);
  to_redial_.push_back(&connection);
  connect(connection);
  to_redial_.pop_back();
}

Reply::Status ConnectionManager::decide_admission(const Hello& hello) {
  const int peer = static_cast<int>(hello.from);
  if (has_ended(peer)) return Reply::Status::rejected;
  if (hello.path >= max_paths)
    return has_descriptors_to_spare() ? Reply::Status::admitted : Reply::Status::no_descriptor;
  try {
    // Dial back, for our replies. That connection's end also proves to the peer that we have ended.
    connection_to(peer, 0);
  } catch (const Error&) {
    ++rejections_;
    return Reply::Status::no_descriptor;
  }
  rejections_ = 0;
  return Reply::Status::admitted;
}

void ConnectionManager::on_acceptor_handshake(PeerConnection& connection) {
  Handshake& handshake = *connection.handshake;
  if (connection.is_open() && handshake.state() == Handshake::State::waiting) return;
  const Hello hello = handshake.hello();
  if (handshake.state() == Handshake::State::close_notice) peers_[hello.from].leaving = true;
  if (handshake.state() == Handshake::State::proven) {
    handshake.decide(decide_admission(hello));
    connection.advance_handshake();
  }
  if (handshake.verdict() != Reply::Status::admitted || !handshake.output().empty())
    return connection.release();
  connection.handshake.reset();
  connection.peer = static_cast<int>(hello.from);
  connection.path = hello.path;
  const auto is_it = [&](const PeerConnection& each) { return &each == &connection; };
  peer_connections_.splice(peer_connections_.end(), unauthenticated_,
                           std::ranges::find_if(unauthenticated_, is_it));
  PeerState& peer = peers_[connection.peer];
  peer.connections.push_back(&connection);
  if (connection.path == 0) peer.in = &connection;
  if (connection.is_half_duplex()) peer.half_duplex_in.push_back(&connection);
  connection.start();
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
    connection.dialled ? on_dialer_handshake(connection) : on_acceptor_handshake(connection);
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

void ConnectionManager::reject_incoming() {
  spare_descriptor_ = {};
  if (const std::unique_ptr<ByteStream> incoming = backend_->accept()) {
    ++rejections_;
    Reply reply = Handshake::no_descriptor();
    const iovec piece{&reply, sizeof reply};
    incoming->write({&piece, 1});
  }
  spare_descriptor_ = any_descriptor();
}

bool ConnectionManager::accept_incoming() {
  bool any = false;
  for (int attempt = 0; attempt < max_accepts_at_once; ++attempt) {
    std::unique_ptr<ByteStream> stream;
    try {
      stream = backend_->accept();
    } catch (const Error&) {
      if (!spare_descriptor_) throw;
      reject_incoming();
    }
    if (!stream) break;
    any = true;
    if (!spare_descriptor_) spare_descriptor_ = any_descriptor();
    PeerConnection& connection = unauthenticated_.emplace_back();
    connection.handshake = Handshake::accept(key_, rank_, peers_.size());
    connection.attach(std::move(stream));
    progress(connection);
  }
  return any;
}

bool ConnectionManager::progress_ready() {
  ready_streams_.clear();
  bool moved = backend_->poll(ready_streams_);
  // Look up all owners first, since handling one connection may destroy the streams of others.
  ready_.clear();
  for (const ByteStream* stream : ready_streams_)
    ready_.push_back(static_cast<PeerConnection*>(static_cast<FrameStream*>(stream->owner)));
  for (PeerConnection* connection : ready_)
    moved |= connection->is_managed && progress(*connection);
  // Accept last, so that a rank with no spare descriptor still answers its connected peers.
  moved |= accept_incoming();
  unauthenticated_.remove_if([](const PeerConnection& each) { return !each.is_open(); });
  while (unauthenticated_.size() > max_unauthenticated + peers_.size() * all_paths)
    unauthenticated_.pop_front();
  if (!to_redial_.empty()) redial_if_due();
  return moved;
}

void ConnectionManager::mark_final_output() {
  const PeerLock lock(mutex_);
  for (PeerConnection& connection : peer_connections_)
    connection.final_output = connection.queued();
}

ConnectionManager::Undelivered ConnectionManager::undelivered() {
  const PeerLock lock(mutex_);
  Undelivered bytes;
  for (const PeerConnection& connection : peer_connections_) {
    if (!connection.is_open() || has_ended(connection.peer)) continue;
    const std::uint64_t unacknowledged =
        connection.is_started() ? connection.stream()->unacknowledged() : 0;
    const std::uint64_t delivered =
        connection.flushed() - std::min(connection.flushed(), unacknowledged);
    bytes.committed += connection.committed - std::min(connection.committed, delivered);
    bytes.all += std::max({connection.final_output, connection.committed, delivered}) - delivered;
  }
  return bytes;
}

}  // namespace shoal::detail
