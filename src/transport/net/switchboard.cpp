#include "transport/net/switchboard.hpp"

#include <sys/eventfd.h>
#include <sys/resource.h>

#include <algorithm>

#include "base/fail.hpp"

namespace shoal::detail {
namespace {

// Beyond these and all that our peers could make, the oldest connection that has not proved itself
// is dropped.
constexpr std::size_t max_strangers = 64;
constexpr int max_accepts_at_once = 64;
// A peer drops a handshake when strangers crowd it, and so does a process that is just ending.
constexpr int max_failed_handshakes = 8;
// A lack of descriptors may pass, so it is an error only after about a second.
constexpr std::chrono::milliseconds redial_period(200);
constexpr int max_turned_away = 4;
// Ranks add half-duplex lines once this many messages have gone each way.
constexpr std::uint64_t messages_before_half_duplex = 8;

Descriptor any_descriptor() { return Descriptor(eventfd(0, EFD_CLOEXEC)); }

}  // namespace

Switchboard::Switchboard(std::unique_ptr<NetBackend> backend, int rank, Key key,
                         Addresses addresses, Seconds keep_alive, Client& client)
    : backend_(std::move(backend)),
      rank_(rank),
      key_(key),
      addresses_(std::move(addresses)),
      keep_alive_(keep_alive),
      client_(client),
      peers_(addresses_.size()),
      reserve_(any_descriptor()) {}

std::unique_ptr<Wire> Switchboard::dial_wire(int peer, int path) {
  const int network = network_of(path);
  return backend_->dial(network, addresses_[peer].at(network));
}

void Switchboard::dial_farewell(Line& line, int peer) {
  line.attach(dial_wire(peer, 0));
  line.handshake = Handshake::farewell(key_, rank_, peer);
}

// What follows may dial again or give the peer up, so it is left to `pump_all`.
void Switchboard::connect(Line& line) {
  line.handshake = Handshake::dial(key_, rank_, line.peer, line.path);
  line.attach(dial_wire(line.peer, line.path));
  line.wire()->watch_room(true);
}

Line& Switchboard::dial(int peer, int path) {
  std::list<Line> made(1);
  Line& line = made.front();
  line.peer = peer;
  line.path = path;
  line.dialled = true;
  connect(line);
  peers_[peer].lines.push_back(&line);
  lines_.splice(lines_.end(), made);
  return line;
}

Line* Switchboard::route(int peer, int path) {
  if (has_ended(peer)) return nullptr;
  Line*& line = peers_[peer].out.at(path);
  if (line == nullptr) line = &dial(peer, path);
  return line;
}

Line* Switchboard::ready_line(int peer, int path) const {
  Line* const line = peers_[peer].out.at(path);
  return line != nullptr && line->is_ready() ? line : nullptr;
}

// A new descriptor is the lowest that is free.
bool Switchboard::has_descriptors_to_spare() const {
  rlimit limit{};
  const Descriptor lowest = any_descriptor();
  return lowest && getrlimit(RLIMIT_NOFILE, &limit) == 0 &&
         static_cast<rlim_t>(lowest.get()) < limit.rlim_cur / 4;
}

Line* Switchboard::take_turn(int peer) {
  Peer& known = peers_[peer];
  if (!known.own_turns.empty()) {
    Line* const line = known.own_turns.front();
    known.peer_turns.push_back(line);
    known.own_turns.erase(known.own_turns.begin());
    return line;
  }
  if (std::min(++known.missed_turns, known.messages_in) < messages_before_half_duplex ||
      std::exchange(known.tried_half_duplex, true)) {
    return nullptr;
  }
  try {
    if (backend_->gains_by_half_duplex() && has_descriptors_to_spare())
      route(peer, max_paths + (rank_ < peer ? 0 : 1));
  } catch (const Error&) {
    // The simplex line will do.
  }
  return nullptr;
}

Line* Switchboard::likely_line(int peer, bool is_small) const {
  const Peer& known = peers_[peer];
  return is_small && !known.peer_turns.empty() ? known.peer_turns.front() : known.in;
}

// Only what happens during a wait counts, since an earlier lack may have passed.
void Switchboard::check_descriptors(int peer, Clock::duration waited) const {
  if (has_ended(peer) || waited < max_turned_away * redial_period) return;
  const Peer& known = peers_[peer];
  const auto is_kept_out = [](const Line* line) { return line->turned_away > max_turned_away; };
  const bool theirs = std::any_of(known.lines.begin(), known.lines.end(), is_kept_out);
  const bool ours =
      turned_away_ > max_turned_away && known.in == nullptr && ready_line(peer, 0) != nullptr;
  if (!theirs && !ours) return;
  fail(ErrorCode::system,
       "rank {} of the job cannot accept a connection from rank {}: it has too many open files. "
       "Raise its limit with `ulimit -n`.",
       theirs ? peer : rank_, theirs ? rank_ : peer);
}

void Switchboard::redial_if_due() {
  const Clock::time_point now = Clock::now();
  if (now < next_redial_) return;
  next_redial_ = now + redial_period;
  for (; !to_redial_.empty(); to_redial_.pop_back()) {
    if (!has_ended(to_redial_.back()->peer)) connect(*to_redial_.back());
  }
}

void Switchboard::on_dialler_handshake(Line& line) {
  const bool decided = line.handshake->state() == Handshake::State::decided;
  if (line.is_open() && line.handshake->state() == Handshake::State::waiting) return;
  const Reply::Status verdict = line.handshake->verdict();
  const Wire::State state = line.wire()->state;
  Peer& peer = peers_[line.peer];
  if (decided && verdict == Reply::Status::admitted && &line != peer.check) {
    line.handshake.reset();
    line.turned_away = 0;
    line.start();
    if (line.is_half_duplex()) return peer.own_turns.push_back(&line);
    if (!line.has_backlog()) line.send({.kind = Frame::Kind::connected});
    return;
  }
  line.release();
  if (line.is_half_duplex()) return;
  if (decided) {
    // After a reset, any answer means that the peer lives and that frames may have been lost.
    if (verdict != Reply::Status::no_descriptor || &line == peer.check)
      return give_up(line.peer, Wire::State::reset, line.path);
    ++line.turned_away;
    return to_redial_.push_back(&line);
  }
  if (state == Wire::State::refused)
    return note_ending(line.peer, Evidence::refusal, state, line.path);
  if (state == Wire::State::silent || state == Wire::State::blocked)
    return give_up(line.peer, state, line.path);
  if (has_ended(line.peer) && &line != peer.check) return;
  if (++line.failed_handshakes == max_failed_handshakes)
    return give_up(line.peer, Wire::State::invalid, line.path);
  to_redial_.push_back(&line);
  connect(line);
  to_redial_.pop_back();
}

Reply::Status Switchboard::judge(const Hello& hello) {
  const int peer = static_cast<int>(hello.from);
  if (has_ended(peer)) return Reply::Status::rejected;
  if (hello.path >= max_paths)
    return has_descriptors_to_spare() ? Reply::Status::admitted : Reply::Status::no_descriptor;
  try {
    // For our answers. Its end is also the peer's proof that this process has ended.
    any_line(peer);
  } catch (const Error&) {
    ++turned_away_;
    return Reply::Status::no_descriptor;
  }
  turned_away_ = 0;
  return Reply::Status::admitted;
}

void Switchboard::on_acceptor_handshake(Line& line) {
  Handshake& handshake = *line.handshake;
  if (line.is_open() && handshake.state() == Handshake::State::waiting) return;
  const Hello hello = handshake.hello();
  if (handshake.state() == Handshake::State::farewell) peers_[hello.from].leaving = true;
  if (handshake.state() == Handshake::State::proven) {
    handshake.decide(judge(hello));
    line.advance_handshake();
  }
  if (handshake.verdict() != Reply::Status::admitted || !handshake.output().empty())
    return line.release();
  line.handshake.reset();
  line.peer = static_cast<int>(hello.from);
  line.path = hello.path;
  const auto is_it = [&](const Line& each) { return &each == &line; };
  lines_.splice(lines_.end(), strangers_,
                std::find_if(strangers_.begin(), strangers_.end(), is_it));
  Peer& peer = peers_[line.peer];
  peer.lines.push_back(&line);
  if (line.path == 0) peer.in = &line;
  if (line.is_half_duplex()) peer.peer_turns.push_back(&line);
  line.start();
}

std::byte* Switchboard::begin(Connection& connection, const Frame& frame) {
  Line& line = static_cast<Line&>(connection);
  line.heard = true;
  const auto& turns = peers_[line.peer].peer_turns;
  const bool may_come =
      line.is_half_duplex()
          ? frame.kind == Frame::Kind::data && std::count(turns.begin(), turns.end(), &line) != 0
          : !line.dialled;
  if (may_come) return client_.begin(line, frame);
  line.close();
  return nullptr;
}

void Switchboard::end(Connection& connection, const Frame& frame) {
  Line& line = static_cast<Line&>(connection);
  Peer& peer = peers_[line.peer];
  if (frame.kind == Frame::Kind::connected) return;
  if (frame.kind == Frame::Kind::farewell) {
    peer.leaving = true;
    return;
  }
  if (frame.kind == Frame::Kind::data) ++peer.messages_in;
  if (line.is_half_duplex()) {
    std::erase(peer.peer_turns, &line);
    peer.own_turns.push_back(&line);
  }
  client_.end(line, frame);
}

bool Switchboard::pump(Line& line) {
  if (line.wire() == nullptr) return false;
  bool moved = false;
  if (line.handshake) [[unlikely]] {
    moved = line.advance_handshake();
    line.dialled ? on_dialler_handshake(line) : on_acceptor_handshake(line);
    if (!line.is_started()) return moved;
  }
  if (line.flush()) return true;
  try {
    if (line.receive(*this)) moved = peers_[line.peer].has_new_input = true;
  } catch (...) {
    // Where it stopped in the stream is lost, and going on could deliver a message twice.
    line.close();
    note_end(line);
    throw;
  }
  if (line.is_open()) return moved;
  note_end(line);
  return true;
}

void Switchboard::turn_away_caller() {
  reserve_ = {};
  if (const std::unique_ptr<Wire> caller = backend_->accept()) {
    ++turned_away_;
    Reply reply = Handshake::no_descriptor();
    const iovec piece{&reply, sizeof reply};
    caller->write({&piece, 1});
  }
  reserve_ = any_descriptor();
}

bool Switchboard::accept_callers() {
  bool any = false;
  for (int turn = 0; turn < max_accepts_at_once; ++turn) {
    std::unique_ptr<Wire> wire;
    try {
      wire = backend_->accept();
    } catch (const Error&) {
      if (!reserve_) throw;
      turn_away_caller();
    }
    if (!wire) break;
    any = true;
    if (!reserve_) reserve_ = any_descriptor();
    Line& line = strangers_.emplace_back();
    line.handshake = Handshake::accept(key_, rank_, static_cast<int>(peers_.size()));
    line.attach(std::move(wire));
    pump(line);
  }
  return any;
}

bool Switchboard::pump_all() {
  ready_wires_.clear();
  bool moved = backend_->poll(ready_wires_);
  // Serving one line may close the wires of others.
  ready_.clear();
  for (const Wire* wire : ready_wires_)
    ready_.push_back(static_cast<Line*>(static_cast<Connection*>(wire->owner)));
  for (Line* line : ready_) moved |= line->is_served && pump(*line);
  // Last, so that a rank with no descriptor to spare still answers those who are connected.
  moved |= accept_callers();
  strangers_.remove_if([](const Line& each) { return !each.is_open(); });
  while (strangers_.size() > max_strangers + peers_.size() * all_paths) strangers_.pop_front();
  if (!to_redial_.empty()) redial_if_due();
  return moved;
}

void Switchboard::mark_final_output() {
  for (Line& line : lines_) line.final_output = line.queued();
}

Switchboard::Undelivered Switchboard::undelivered() {
  Undelivered bytes;
  for (const Line& line : lines_) {
    if (!line.is_open() || has_ended(line.peer)) continue;
    const std::uint64_t unacknowledged = line.is_started() ? line.wire()->unacknowledged() : 0;
    const std::uint64_t delivered = line.flushed() - std::min(line.flushed(), unacknowledged);
    bytes.promised += line.promised - std::min(line.promised, delivered);
    bytes.all += std::max({line.final_output, line.promised, delivered}) - delivered;
  }
  return bytes;
}

}  // namespace shoal::detail
