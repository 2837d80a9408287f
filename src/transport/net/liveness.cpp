// What the ends of connections tell of a peer: whether it has gone, and how sure that is.
//
// A live rank only ever resets a line. So an orderly close proves that the process has ended, and a
// simplex line from a process that ends is always closed in that way, after all of its frames.
#include <fmt/core.h>

#include <algorithm>

#include "transport/net/switchboard.hpp"

namespace shoal::detail {
namespace {

// The farewell of a rank that has no line to us comes on a connection of its own.
constexpr std::chrono::milliseconds grace(50);
constexpr int max_pumps_for_a_farewell = 64;

}  // namespace

void Switchboard::note_ending(int peer, Evidence evidence, Wire::State cause, int path) {
  Peer& known = peers_[peer];
  // A rank that was given up may have gone on without us, so its later end changes nothing.
  if (known.evidence == Evidence::presumed || evidence < known.evidence) return;
  if (known.evidence == Evidence::none) {
    known.last_input = known.ended_at = Clock::now();
    for (const Line* line : known.lines) {
      if (line->is_open()) line->wire()->expect_end();
    }
  }
  known.evidence = evidence;
  known.ending = cause;
  known.ended_path = path;
}

void Switchboard::give_up(int peer, Wire::State cause, int path) {
  Peer& known = peers_[peer];
  if (known.evidence == Evidence::presumed) return;
  note_ending(peer, known.leaving ? Evidence::certain : Evidence::presumed, cause, path);
  if (known.evidence != Evidence::presumed) return;
  for (Line* line : known.lines) line->reset();
  given_up_.push_back(peer);
}

void Switchboard::tell_of_losses(int peer) {
  std::size_t& told = peers_[peer].losses_told;
  Line* const line = told < given_up_.size() ? any_line(peer) : nullptr;
  for (; line != nullptr && told < given_up_.size(); ++told)
    line->send({.kind = Frame::Kind::lost, .group = static_cast<std::uint64_t>(given_up_[told])});
}

void Switchboard::note_end(Line& line) {
  if (line.wire() == nullptr) return;
  const Wire::State state = line.wire()->state;
  line.reset();
  Peer& peer = peers_[line.peer];
  std::erase(peer.own_turns, &line);
  std::erase(peer.peer_turns, &line);
  // The dialer may have dropped it before the handshake's end. Our own line will tell.
  if (!line.dialled && !line.heard && state != Wire::State::invalid) return;
  if (state == Wire::State::closed)
    return note_ending(line.peer, Evidence::certain, state, line.path);
  const bool we_write = line.dialled || line.is_half_duplex();
  if (state != Wire::State::reset || !we_write) return give_up(line.peer, state, line.path);
  // A process that ends with our frames unread resets the line too. Then its port refuses.
  if (has_ended(line.peer)) return;
  note_ending(line.peer, Evidence::refusal, Wire::State::closed, line.path);
  if (!peer.leaving) peer.check = &dial(line.peer, 0);
}

void Switchboard::check_pulses(Clock::time_point now) {
  for (Line& line : lines_) {
    if (!line.is_open()) continue;
    line.wire()->check_pulse(now);
    if (!line.is_open()) line.is_started() ? note_end(line) : on_dialler_handshake(line);
  }
}

// Over a slow link, the kernel of a process that has ended may go on sending for long.
bool Switchboard::is_draining(int peer, Clock::time_point now) {
  Peer& known = peers_[peer];
  try {
    // We may not have run during the grace.
    for (int turn = 0; turn < max_pumps_for_a_farewell && pump_all();) ++turn;
  } catch (const Error&) {
    // A caller that cannot be accepted says nothing of this peer.
  }
  const auto may_bring_news = [&](const Line* line) {
    return line->is_open() && (line->brings_input() ||
                               (line == known.check && evidence_of(peer) == Evidence::refusal));
  };
  if (std::none_of(known.lines.begin(), known.lines.end(), may_bring_news)) return false;
  if (std::exchange(known.has_new_input, false)) known.last_input = now;
  if (now - known.last_input < keep_alive_) return true;
  const bool refuses = known.ending == Wire::State::refused;
  give_up(peer, refuses ? Wire::State::blocked : Wire::State::silent, known.ended_path);
  return false;
}

Liveness Switchboard::liveness_of(int peer, Clock::time_point now) {
  Peer& known = peers_[peer];
  if (!known.drained) {
    if (!has_ended(peer) || now < known.ended_at + grace || is_draining(peer, now))
      return Liveness::alive;
    known.drained = true;
    for (Line* line : known.lines) line->reset();
  }
  return known.leaving && known.evidence != Evidence::presumed ? Liveness::left : Liveness::died;
}

Evidence Switchboard::evidence_of(int peer) const {
  const Peer& known = peers_[peer];
  return known.evidence == Evidence::refusal && known.leaving ? Evidence::certain : known.evidence;
}

std::string Switchboard::cause_of_death(int peer) const {
  const Peer& known = peers_[peer];
  const std::string address = addresses_[peer].at(network_of(known.ended_path)).text();
  switch (known.ending) {
    case Wire::State::silent:
      return fmt::format("{} does not answer, so its host or the link to it is down", address);
    case Wire::State::refused:
      return fmt::format(
          "{} refuses connections, so its process is gone or a firewall is in the way", address);
    case Wire::State::blocked:
      return fmt::format("a firewall or a route rejects connections to {}", address);
    case Wire::State::reset:
      return fmt::format(
          "the connection to {} was reset, so that rank has given this one up for dead or a "
          "firewall is in the way",
          address);
    case Wire::State::broken:
      return fmt::format(
          "{} answers, but UCX cannot reach it. Check that link, UCX_TLS and UCX_NET_DEVICES",
          address);
    case Wire::State::invalid:
      return fmt::format("what came from {} could not be authenticated or taken in", address);
    case Wire::State::reported:
      return fmt::format("{} and another rank cannot reach each other", address);
    case Wire::State::open:
    case Wire::State::closed: break;
  }
  return fmt::format("its process at {} was killed, crashed or skipped its exit handlers", address);
}

}  // namespace shoal::detail
