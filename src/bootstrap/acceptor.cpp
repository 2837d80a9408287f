#include "bootstrap/acceptor.hpp"

#include <sys/socket.h>

#include <algorithm>
#include "base/mapping.hpp"

namespace shoal::detail {
namespace {

// Beyond these and one for each missing rank, the oldest is dropped. A true rank then comes again.
constexpr int spare_connections = 32;

}  // namespace

Acceptor::Acceptor(const Credentials& credentials, Socket local_listener, int ranks)
    : credentials_(credentials), ranks_(ranks), local_listener_(std::move(local_listener)) {}

void Acceptor::add_listeners(std::vector<Descriptor> listeners) {
  for (Descriptor& added : listeners) {
    // Ranks that were forked from the maker of root info all pass the same ones.
    const auto is_it = [&](const Descriptor& each) { return inode_of(each) == inode_of(added); };
    if (std::none_of(listeners_.begin(), listeners_.end(), is_it))
      listeners_.push_back(std::move(added));
  }
}

void Acceptor::close() {
  local_listener_.reset();
  // Forked processes may hold copies.
  for (const Descriptor& each : listeners_) shutdown(each.get(), SHUT_RDWR);
  listeners_.clear();
}

std::string Acceptor::addresses() const {
  std::string text;
  for (const Descriptor& each : listeners_)
    text += (text.empty() ? "" : ", ") + Endpoint::local_end(each).text();
  return text;
}

void Acceptor::watch(std::vector<pollfd>& sockets) const {
  for (const Pending& each : pending_) sockets.push_back(each.socket.readable());
  for (const Descriptor& each : listeners_) sockets.push_back({each.get(), POLLIN, 0});
  sockets.push_back(local_listener_->readable());
}

std::vector<Acceptor::Accepted> Acceptor::serve(std::span<const pollfd> polled) {
  std::vector<Accepted> accepted;
  auto entry = polled.begin();
  for (auto each = pending_.begin(); each != pending_.end(); ++entry) {
    each = entry->revents == 0 || advance(*each, accepted) ? std::next(each) : pending_.erase(each);
  }
  for (auto listener = listeners_.begin(); listener != listeners_.end(); ++entry) {
    if (auto socket = (entry->revents & POLLIN) != 0 ? Socket::answer(*listener) : std::nullopt)
      add_pending(std::move(*socket));
    // An earlier job has shut it.
    listener = (entry->revents & POLLHUP) != 0 ? listeners_.erase(listener) : std::next(listener);
  }
  if (auto socket = local_listener_->accept(); socket && socket->peer_is_this_user())
    add_pending(std::move(*socket));
  return accepted;
}

void Acceptor::add_pending(Socket socket) {
  const bool remote = socket.is_remote();
  pending_.push_back({std::move(socket), ServerHandshake(credentials_, remote)});
  while (std::ssize(pending_) > spare_connections + std::max(ranks_ - accepted_count_, 0))
    pending_.pop_front();
}

bool Acceptor::advance(Pending& pending, std::vector<Accepted>& accepted) {
  auto& [socket, handshake] = pending;
  const auto [closed, packet, files] = socket.receive();
  if (!packet) return !closed;
  // A new socket has room for these few bytes, so no stranger is waited for.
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
