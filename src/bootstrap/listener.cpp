#include "bootstrap/listener.hpp"

#include <sys/socket.h>

#include <algorithm>

#include "base/mapping.hpp"

namespace shoal::detail {
namespace {

// Unauthenticated connections are limited to this many, plus one for each missing rank. Beyond that
// the oldest is dropped. If it was a real rank's, that rank connects again.
constexpr int max_spare_connections = 32;

}  // namespace

BootstrapListener::BootstrapListener(const Credentials& credentials, Socket local_listener,
                                     int ranks)
    : credentials_(credentials), ranks_(ranks), local_listener_(std::move(local_listener)) {}

void BootstrapListener::add_listeners(std::vector<Descriptor> listeners) {
  for (Descriptor& added : listeners) {
    // Ranks that were forked from the process that made the root info all pass the same sockets.
    if (std::ranges::count(listeners_, inode_of(added), inode_of) == 0)
      listeners_.push_back(std::move(added));
  }
}

void BootstrapListener::close() {
  local_listener_.reset();
  // Closing alone would not stop the listening, since forked processes may hold copies.
  for (const Descriptor& each : listeners_) shutdown(each.get(), SHUT_RDWR);
  listeners_.clear();
}

std::string BootstrapListener::addresses() const {
  std::string text;
  for (const Descriptor& each : listeners_)
    text += (text.empty() ? "" : ", ") + Endpoint::local_end(each).text();
  return text;
}

void BootstrapListener::watch(std::vector<pollfd>& sockets) const {
  for (const Unauthenticated& each : unauthenticated_) sockets.push_back(each.socket.readable());
  for (const Descriptor& each : listeners_) sockets.push_back({each.get(), POLLIN, 0});
  sockets.push_back(local_listener_->readable());
}

std::vector<BootstrapListener::Authenticated> BootstrapListener::serve(
    std::span<const pollfd> polled) {
  std::vector<Authenticated> accepted;
  auto entry = polled.begin();
  for (auto each = unauthenticated_.begin(); each != unauthenticated_.end(); ++entry) {
    each = entry->revents == 0 || advance(*each, accepted) ? std::next(each)
                                                           : unauthenticated_.erase(each);
  }
  for (auto listener = listeners_.begin(); listener != listeners_.end(); ++entry) {
    if (auto socket = (entry->revents & POLLIN) != 0 ? Socket::accept_tcp(*listener) : std::nullopt)
      add_connection(std::move(*socket));
    // POLLHUP means that an earlier job has shut this shared socket down.
    listener = (entry->revents & POLLHUP) != 0 ? listeners_.erase(listener) : std::next(listener);
  }
  if (auto socket = local_listener_->accept_local(); socket && socket->peer_is_this_user())
    add_connection(std::move(*socket));
  return accepted;
}

void BootstrapListener::add_connection(Socket socket) {
  const bool remote = socket.is_remote();
  unauthenticated_.push_back({std::move(socket), ServerHandshake(credentials_, remote)});
  while (std::ssize(unauthenticated_) >
         max_spare_connections + std::max(ranks_ - accepted_count_, 0))
    unauthenticated_.pop_front();
}

bool BootstrapListener::advance(Unauthenticated& connection, std::vector<Authenticated>& accepted) {
  auto& [socket, handshake] = connection;
  const auto [closed, packet, files] = socket.receive();
  if (!packet) return !closed;
  // A new socket has room for these few bytes, so an unauthenticated peer can never block us.
  if (const auto reply = handshake.answer(*packet)) socket.send(*reply, Clock::now());
  const Packet& hello = handshake.hello();
  if (handshake.state() == HandshakeState::accepted) {
    ++accepted_count_;
    accepted.push_back({std::move(socket), hello});
  } else if (handshake.state() == HandshakeState::wrong_secret &&
             credentials_.needs_user_secret(socket.is_remote()) && hello.size == ranks_) {
    denied_ranks_.emplace(hello.rank, Clock::now());
    secret_problem_ = handshake.problem();
  }
  return handshake.state() == HandshakeState::pending;
}

}  // namespace shoal::detail
