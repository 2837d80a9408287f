// The part of `ConnectionManager` that accepts connections, and keeps them until they have
// authenticated. `acceptor_mutex_` guards those, so that no peer's traffic waits for a stranger.
#include "shoal/error.hpp"
#include "transport/net/connection_manager.hpp"

namespace shoal::detail {
namespace {

// Beyond this many and all that our peers could make, the oldest unauthenticated one is dropped.
constexpr std::size_t max_unauthenticated = 64;
constexpr int max_accepts_at_once = 64;

}  // namespace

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

// The dialer has proved that it holds the key.
void ConnectionManager::admit(std::unique_ptr<PeerConnection> incoming) {
  PeerConnection& connection = *incoming;
  Handshake& handshake = *connection.handshake;
  const Hello hello = handshake.hello();
  PeerState& peer = peers_[hello.from];
  const PeerLock lock(peer.mutex);
  if (handshake.state() == Handshake::State::close_notice) {
    peer.leaving = true;
    return;
  }
  handshake.decide(decide_admission(hello));
  connection.advance_handshake();
  if (handshake.verdict() != Reply::Status::admitted || !handshake.output().empty()) return;
  connection.handshake.reset();
  connection.peer = static_cast<int>(hello.from);
  connection.path = hello.path;
  connection.tag = next_tag(connection.peer);
  connection.stream()->report_as(connection.tag);
  peer.connections.push_back(std::move(incoming));
  if (connection.path == 0) peer.in = &connection;
  if (connection.is_half_duplex()) peer.half_duplex_in.push_back(&connection);
  connection.start();
  progress(connection);
}

bool ConnectionManager::progress_unauthenticated(StreamTag tag) {
  const auto found = unauthenticated_.find(tag);
  if (found == unauthenticated_.end()) return false;
  const bool moved = found->second->advance_handshake();
  const Handshake::State state = found->second->handshake->state();
  if (found->second->is_open() && state == Handshake::State::waiting) return moved;
  std::unique_ptr<PeerConnection> connection = std::move(unauthenticated_.extract(found).mapped());
  if (state == Handshake::State::proven || state == Handshake::State::close_notice)
    admit(std::move(connection));
  return moved;
}

void ConnectionManager::reject_incoming(int network) {
  spare_descriptor_ = {};
  if (const std::unique_ptr<ByteStream> incoming = backend_->accept(network)) {
    ++rejections_;
    Reply reply = Handshake::no_descriptor();
    const iovec piece{&reply, sizeof reply};
    incoming->write({&piece, 1});
  }
  spare_descriptor_ = any_descriptor();
}

bool ConnectionManager::accept_incoming(int network) {
  bool any = false;
  for (int attempt = 0; attempt < max_accepts_at_once; ++attempt) {
    std::unique_ptr<ByteStream> stream;
    try {
      stream = backend_->accept(network);
    } catch (const Error&) {
      if (!spare_descriptor_) throw;
      reject_incoming(network);
    }
    if (!stream) break;
    any = true;
    if (!spare_descriptor_) spare_descriptor_ = any_descriptor();
    auto connection = std::make_unique<PeerConnection>();
    connection->handshake = Handshake::accept(key_, rank_, peers_.size());
    const StreamTag tag = next_unauthenticated_++;
    stream->report_as(tag);
    connection->attach(std::move(stream));
    unauthenticated_.emplace(tag, std::move(connection));
    progress_unauthenticated(tag);
  }
  while (unauthenticated_.size() > max_unauthenticated + peers_.size() * all_paths)
    unauthenticated_.erase(unauthenticated_.begin());
  return any;
}

bool ConnectionManager::progress_incoming(std::span<const StreamTag> tags, IfBusy if_busy) {
  const PeerLock lock = take(acceptor_mutex_, if_busy);
  if (!lock) return false;
  bool moved = false;
  for (const StreamTag tag : tags) {
    if (tag >= max_networks) moved |= progress_unauthenticated(tag);
  }
  // Accept last, since a connection that has just ended may have freed a descriptor.
  for (const StreamTag tag : tags) {
    if (tag < max_networks) moved |= accept_incoming(static_cast<int>(tag));
  }
  return moved;
}

}  // namespace shoal::detail
