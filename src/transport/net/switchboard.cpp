#include "transport/net/switchboard.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "base/wire.hpp"

namespace shoal::detail {
namespace {

using Kind = Frame::Kind;

// Beyond these and all that our peers could make, the oldest connection that has not shown the key
// is dropped.
constexpr std::size_t most_strangers = 64;
// After one connection has ended, the others may still hold the peer's last words.
constexpr std::chrono::milliseconds grace(50);

}  // namespace

Switchboard::Switchboard(std::unique_ptr<Carrier> carrier, int rank, Key key, Addresses addresses,
                         Client& client)
    : carrier_(std::move(carrier)),
      rank_(rank),
      key_(key),
      addresses_(std::move(addresses)),
      client_(client),
      peers_(addresses_.size()) {}

// Both ends may dial at once. The lower rank's choice holds, so that data and acknowledgements
// share packets; the higher one waits to learn it.
void Switchboard::dial(int peer, int path) {
  Peer& known = peers_[peer];
  if (known.ending != Wire::State::open || known.dialled.at(path)) return;
  const int network = path / most_stripes;
  Line& line = lines_.emplace_back(carrier_->dial(network, addresses_[peer].at(network)));
  known.dialled.at(path) = true;
  line.peer = peer;
  line.path = path;
  if (known.first == nullptr) known.first = &line;
  if (rank_ < peer) known.routes.at(path) = &line;
  const Greeting greeting{key_, wire_version, static_cast<std::uint32_t>(rank_),
                          static_cast<std::uint32_t>(peer), static_cast<std::uint32_t>(path)};
  line.send({.kind = Kind::greeting, .bytes = sizeof greeting}, &greeting);
  line.wire()->greeted();
  pump(line);
}

Switchboard::Line* Switchboard::route(int peer, int path) {
  Line*& line = peers_[peer].routes.at(path);
  if (line == nullptr) dial(peer, path);
  return line;
}

Switchboard::Line* Switchboard::any_line(int peer) {
  if (!is_connected(peer)) dial(peer, 0);
  return peers_[peer].ending == Wire::State::open ? peers_[peer].first : nullptr;
}

void Switchboard::admit(Line& line) {
  const Greeting& greeting = line.greeting;
  // In constant time.
  const bool has_key = ((greeting.key[0] ^ key_[0]) | (greeting.key[1] ^ key_[1])) == 0;
  if (!has_key || greeting.version != wire_version ||
      greeting.to != static_cast<std::uint32_t>(rank_) || greeting.from >= peers_.size() ||
      greeting.path >= most_paths) {
    return line.close();
  }
  line.peer = static_cast<int>(greeting.from);
  line.path = static_cast<int>(greeting.path);
  const auto is_it = [&](const Line& each) { return &each == &line; };
  lines_.splice(lines_.end(), strangers_,
                std::find_if(strangers_.begin(), strangers_.end(), is_it));
  line.wire()->greeted();
  Peer& peer = peers_[line.peer];
  peer.heard = true;
  if (peer.first == nullptr) peer.first = &line;
  Line*& route = peer.routes.at(line.path);
  if (route != nullptr) return;
  route = &line;
  line.send({.kind = Kind::adopted});
}

std::byte* Switchboard::begin(Connection& connection, const Frame& frame) {
  Line& line = static_cast<Line&>(connection);
  // Nothing is set aside for a stranger but room for its greeting.
  if ((frame.kind == Kind::greeting) != (line.peer < 0)) {
    line.close();
    return nullptr;
  }
  return line.peer < 0 ? reinterpret_cast<std::byte*>(&line.greeting) : client_.begin(line, frame);
}

void Switchboard::end(Connection& connection, const Frame& frame) {
  Line& line = static_cast<Line&>(connection);
  if (frame.kind == Kind::greeting) return admit(line);
  Peer& peer = peers_[line.peer];
  peer.heard = true;
  if (frame.kind == Kind::adopted) {
    if (peer.routes.at(line.path) == nullptr) peer.routes.at(line.path) = &line;
  } else if (frame.kind == Kind::farewell) {
    peer.leaving = true;
  } else {
    client_.end(line, frame);
  }
}

void Switchboard::note_end(Line& line) {
  if (line.peer >= 0 && peers_[line.peer].ending == Wire::State::open) {
    Peer& peer = peers_[line.peer];
    peer.ending = line.wire()->state;
    peer.ended_path = line.path;
    peer.ended_at = Clock::now();
  }
  line.release();
}

bool Switchboard::pump(Line& line) {
  if (line.wire() == nullptr) return false;
  const bool flushed = line.flush();
  bool received = true;
  try {
    received = line.receive(*this);
  } catch (...) {
    // Where it stopped in the stream is lost, and going on could deliver a message twice.
    line.close();
    note_end(line);
    throw;
  }
  if (!line.is_open()) note_end(line);
  return flushed || received;
}

bool Switchboard::pump_all() {
  ready_.clear();
  carrier_->poll(ready_);
  bool moved = false;
  for (Wire* wire : ready_)
    moved |= pump(static_cast<Line&>(*static_cast<Connection*>(wire->owner)));
  // Last, so that a rank with no descriptor to spare still answers those who are connected.
  while (auto wire = carrier_->accept()) moved |= pump(strangers_.emplace_back(std::move(wire)));
  strangers_.remove_if([](const Line& each) { return !each.is_open(); });
  while (strangers_.size() > most_strangers + peers_.size() * most_paths) strangers_.pop_front();
  return moved;
}

void Switchboard::check_pulses(Clock::time_point now) {
  for (Line& line : lines_) {
    if (!line.is_open()) continue;
    line.wire()->check_pulse(now);
    if (!line.is_open()) note_end(line);
  }
}

bool Switchboard::has_delivered(bool known_peers_only) {
  return std::all_of(lines_.begin(), lines_.end(), [&](const Line& line) {
    const Peer& peer = peers_[line.peer];
    return !line.is_open() || peer.ending != Wire::State::open ||
           (known_peers_only && !peer.heard) ||
           (!line.has_backlog() && line.wire()->has_delivered());
  });
}

Life Switchboard::life_of(int peer, Clock::time_point now) {
  const Peer& known = peers_[peer];
  if (known.ending == Wire::State::open || now < known.ended_at + grace) return Life::alive;
  // We may not have run during the grace.
  bool unread = false;
  for (Line& line : lines_) unread |= line.peer == peer && pump(line);
  if (unread && known.ending != Wire::State::silent) return Life::alive;
  return known.leaving ? Life::left : Life::died;
}

std::string Switchboard::cause_of_death(int peer) const {
  const Peer& known = peers_[peer];
  const std::string address = addresses_[peer].at(known.ended_path / most_stripes).text();
  if (known.ending == Wire::State::silent) {
    return fmt::format("{} does not answer, so its host or the link to it is down", address);
  }
  if (known.ending == Wire::State::refused) {
    return fmt::format("{} refuses connections, so its process is gone or a firewall is in the way",
                       address);
  }
  if (known.ending == Wire::State::broken) {
    return fmt::format(
        "{} answers, but UCX cannot reach it. Check that link, UCX_TLS and UCX_NET_DEVICES",
        address);
  }
  return fmt::format("its process at {} was killed, crashed or skipped its exit handlers", address);
}

}  // namespace shoal::detail
