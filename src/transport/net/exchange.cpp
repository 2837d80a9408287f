#include "transport/net/exchange.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <thread>

#include "base/collective.hpp"
#include "transport/net/report.hpp"

namespace shoal::detail {
namespace {

using namespace std::chrono_literals;
using Kind = Frame::Kind;

// A sender may start a message while it has less than this outstanding. Small messages count as a
// page, which bounds their number.
constexpr std::uint64_t window = std::uint64_t{1} << 20;
constexpr std::uint64_t credit_for(std::size_t bytes) { return std::max<std::size_t>(bytes, 4096); }

// How many retired groups can still tell a late peer how they ended.
constexpr std::size_t most_remembered = 1024;

// Among many peers, news goes only to those that are connected. The others learn by asking.
template <class Send>
void tell(Switchboard& switchboard, std::span<const int> peers, Send send) {
  constexpr std::size_t most_dialled = 64;
  for (const int peer : peers) {
    if (peers.size() > most_dialled && !switchboard.is_connected(peer)) continue;
    try {
      if (Switchboard::Line* line = switchboard.any_line(peer)) send(*line);
    } catch (const Error&) {
      // No descriptor was free to dial it. Those who are connected need none.
    }
  }
}

}  // namespace

Exchange::Exchange(std::unique_ptr<Carrier> carrier, int rank, Key key, Addresses addresses,
                   std::vector<int> remote, RankRecord& record)
    : doorbell_(record.doorbell),
      teardown_(record.teardown),
      remote_(std::move(remote)),
      switchboard_(std::move(carrier), rank, key, std::move(addresses), *this) {
  watcher_.emplace([this] { return serve(); });
  exit_hook_.emplace([this] { leave(); });
}

Exchange::~Exchange() {
  exit_hook_.reset();
  watcher_.reset();
  leave();
}

// Closing a socket with unread input discards its unsent output, so that must be out first.
void Exchange::leave() try {
  const NoCancellation no_cancellation;
  std::unique_lock lock(mutex_, std::defer_lock);
  // A signal handler that exits may have interrupted this very thread, with the lock held.
  for (const Clock::time_point limit = Clock::now() + 1s; !lock.try_lock();
       std::this_thread::yield()) {
    if (Clock::now() > limit) return;
  }
  tell(switchboard_, remote_, [](Line& line) { line.send({.kind = Kind::farewell}); });
  const Clock::time_point start = Clock::now();
  for (Clock::duration spent{}; spent < 10s && !switchboard_.has_delivered(spent > 1s);
       spent = Clock::now() - start) {
    try {
      if (switchboard_.pump_all()) continue;
    } catch (const Error&) {
      // A caller that cannot be accepted must not cost the others their data.
    }
    lock.unlock();
    std::this_thread::sleep_for(200us);
    lock.lock();
  }
  switchboard_.carrier().stop();
} catch (const std::exception& error) {
  warn(error.what());
}

int Exchange::serve() {
  const std::lock_guard lock(mutex_);
  if (switchboard_.pump_all()) doorbell_.fence_and_ring();
  return switchboard_.carrier().arm();
}

// Reading the line that we expect saves asking which is ready.
void Exchange::pump(Line* likely) {
  const NoCancellation no_cancellation;
  watcher_->note_poll();
  const bool moved =
      likely != nullptr && ++polls_ % 8 != 0 ? switchboard_.pump(*likely) : switchboard_.pump_all();
  if (moved) doorbell_.fence_and_ring();
}

void Exchange::poll() {
  const std::lock_guard lock(mutex_);
  pump(nullptr);
}

void Exchange::open(const Post& post) {
  const std::lock_guard lock(mutex_);
  parties_[post.id].post = &post;
}

void Exchange::retire(const Post& post) {
  const std::lock_guard lock(mutex_);
  Party& party = parties_[post.id];
  party.post = nullptr;
  party.last_report = std::make_unique<Report>(report_of(post));
  party.name = post.name.data();
  for (auto& [peer, contact] : party.contacts) {
    contact.channels.clear();
    contact.report.reset();
  }
  retired_.push_back(post.id);
  if (retired_.size() <= most_remembered) return;
  parties_.erase(retired_.front());
  retired_.pop_front();
}

Exchange::Channel& Exchange::find_channel(std::uint64_t group, int peer, int lane) {
  Contact& contact = parties_[group].contacts[peer];
  Channel& channel = contact.channels[lane];
  channel.group = group;
  channel.peer = peer;
  channel.lane = static_cast<std::uint8_t>(lane);
  channel.contact = &contact;
  return channel;
}

Exchange::Channel& Exchange::channel(std::uint64_t group, int peer, int lane) {
  const std::lock_guard lock(mutex_);
  return find_channel(group, peer, lane);
}

bool Exchange::send(Channel& channel, int path, Signature signature, std::span<iovec> pieces) {
  const NoCancellation no_cancellation;
  const std::lock_guard lock(mutex_);
  const auto has_room = [&] {
    if (channel.out == nullptr) channel.out = switchboard_.route(channel.peer, path);
    return channel.out != nullptr && channel.out->is_open() && !channel.out->has_backlog() &&
           channel.sent - channel.delivered < window;
  };
  if (!has_room()) {
    pump(channel.out);
    if (!has_room()) return false;
  }
  std::size_t bytes = 0;
  for (const iovec& piece : pieces.subspan(1)) bytes += piece.iov_len;
  channel.out->send({Kind::data, channel.lane, 0, static_cast<std::uint32_t>(bytes), channel.group,
                     channel.acknowledged = channel.taken, signature},
                    pieces);
  channel.queued_until = channel.out->queued();
  channel.sent += credit_for(bytes);
  ++channel.contact->messages_sent.at(path);
  return true;
}

bool Exchange::has_flushed(Channel& channel) {
  const std::lock_guard lock(mutex_);
  const auto done = [&] {
    return channel.out == nullptr || channel.out->flushed() >= channel.queued_until;
  };
  if (!done()) pump(channel.out);
  return done();
}

const Cell* Exchange::peek(Channel& channel, bool polls) {
  const std::lock_guard lock(mutex_);
  if (!channel.first && polls) pump(channel.in != nullptr ? channel.in : channel.out);
  return channel.first ? &channel.first->cell : nullptr;
}

void Exchange::take(Channel& channel) {
  const std::lock_guard lock(mutex_);
  std::unique_ptr<Parcel> parcel = std::move(channel.first);
  channel.first = std::move(parcel->next);
  channel.taken += credit_for(parcel->bytes);
  pool_.give_back(std::move(parcel));
  if (channel.taken - channel.acknowledged < window / 2) return;
  const NoCancellation no_cancellation;
  channel.in->send(
      {Kind::credit, channel.lane, 0, 0, channel.group, channel.acknowledged = channel.taken});
}

std::byte* Exchange::begin(Line& line, const Frame& frame) {
  if (frame.bytes == 0 && frame.kind != Kind::data) return nullptr;
  if (frame.kind == Kind::teardown) return reinterpret_cast<std::byte*>(&line.teardown);
  if (frame.kind == Kind::report) {
    line.report = std::make_unique<Report>();
    return reinterpret_cast<std::byte*>(line.report.get());
  }
  line.parcel = pool_.take(frame.bytes, frame.signature);
  return line.parcel->payload();
}

void Exchange::end(Line& line, const Frame& frame) {
  if (frame.kind == Kind::probe) {
    const Teardown notice = teardown_.load();
    line.send({.kind = Kind::teardown, .bytes = sizeof notice, .group = frame.group}, &notice);
    return send_report(line, frame.group);
  }
  Party& party = parties_[frame.group];
  if (party.last_report) return warn_if_mismatched(party, line.peer, frame);
  if (frame.kind == Kind::teardown) {
    party.contacts[line.peer].teardown = line.teardown;
    return;
  }
  if (frame.kind == Kind::report) {
    Contact& contact = party.contacts[line.peer];
    contact.probed = false;
    if (frame.bytes == 0) contact.absent_at = contact.probed_at;
    // Reports may overtake each other on two lines, but nothing undoes an end.
    const bool has_ended =
        contact.report && (contact.report->failure_code != 0 || contact.report->retired != 0);
    if (frame.bytes != 0 && !has_ended) contact.report = std::move(line.report);
    return;
  }
  Channel& channel = find_channel(frame.group, line.peer, frame.lane);
  channel.delivered = std::clamp(frame.taken, channel.delivered, channel.sent);
  if (frame.kind != Kind::data) return;
  if (channel.received - channel.taken >= window) return line.close();
  channel.received += credit_for(frame.bytes);
  ++channel.contact->messages_arrived.at(line.path);
  channel.in = &line;
  Parcel* const parcel = line.parcel.get();
  (channel.first ? channel.last->next : channel.first) = std::move(line.parcel);
  channel.last = parcel;
}

// Ranks that had nothing to wait for may all destroy a group while their messages still cross. A
// call that has succeeded took every message that it expected.
void Exchange::warn_if_mismatched(Party& party, int peer, const Frame& frame) {
  const Report& own = *party.last_report;
  const Signature theirs = frame.signature;
  if (frame.kind != Kind::data || is_transfer(theirs.collective()) || own.failure_code != 0) return;
  for (std::uint64_t age = 0; age < std::min(own.started, Report::depth); ++age) {
    const std::uint64_t number = own.started - age;
    const Signature ours = own.calls.at(number % Report::depth);
    if (ours == History::forgotten || ours.mark() != theirs.mark()) continue;
    if (std::exchange(party.warned, true)) return;
    warn(fmt::format(
        "{} #{} on \"{}\": rank {} of the job called {} with {}, but this rank passed {}. Every "
        "rank must make the same call.",
        to_string(ours.collective()), number, party.name, peer, to_string(theirs.collective()),
        theirs.arguments(), ours.arguments()));
  }
}

void Exchange::send_report(Line& line, std::uint64_t group) {
  const auto party = parties_.find(group);
  if (party == parties_.end() || (party->second.post == nullptr && !party->second.last_report)) {
    return line.send({.kind = Kind::report, .group = group});
  }
  Party& known = party->second;
  Report report = known.post != nullptr ? report_of(*known.post) : *known.last_report;
  report.messages_sent = known.contacts[line.peer].messages_sent;
  line.send({.kind = Kind::report, .bytes = sizeof report, .group = group}, &report);
}

void Exchange::probe(std::uint64_t group, int peer) {
  const NoCancellation no_cancellation;
  const std::lock_guard lock(mutex_);
  Contact& contact = parties_[group].contacts[peer];
  if (contact.probed) return;
  contact.probed_at = Clock::now();
  if (Line* line = switchboard_.any_line(peer)) line->send({.kind = Kind::probe, .group = group});
  contact.probed = true;
}

void Exchange::announce(const Post& post, std::span<const int> peers) try {
  const NoCancellation no_cancellation;
  const std::lock_guard lock(mutex_);
  tell(switchboard_, peers, [&](Line& line) { send_report(line, post.id); });
} catch (const std::exception&) {
  // Those who wait for us will ask.
}

std::unique_ptr<Report> Exchange::take_report(std::uint64_t group, int peer) {
  const NoCancellation no_cancellation;
  const std::lock_guard lock(mutex_);
  auto& contacts = parties_[group].contacts;
  const auto found = contacts.find(peer);
  if (found == contacts.end()) return nullptr;
  Contact& contact = found->second;
  if (!contact.report) return nullptr;
  const auto& arrived = contact.messages_arrived;
  // A failure need not wait for messages that a dying process may never deliver.
  const bool believed = std::equal(arrived.begin(), arrived.end(),
                                   contact.report->messages_sent.begin(), std::greater_equal()) ||
                        switchboard_.life_of(peer, Clock::now()) != Life::alive;
  return believed ? std::move(contact.report) : nullptr;
}

std::optional<Teardown> Exchange::take_teardown(std::uint64_t group, int peer) {
  const std::lock_guard lock(mutex_);
  return std::exchange(parties_[group].contacts[peer].teardown, std::nullopt);
}

bool Exchange::was_absent_after(std::uint64_t group, int peer, int gone) {
  const std::lock_guard lock(mutex_);
  return parties_[group].contacts[peer].absent_at > switchboard_.ended_at(gone);
}

std::optional<Signature> Exchange::unread(std::uint64_t group, int peer) {
  const std::lock_guard lock(mutex_);
  for (const auto& [lane, channel] : parties_[group].contacts[peer].channels) {
    if (channel.first && !is_transfer(channel.first->cell.signature.collective()))
      return channel.first->cell.signature;
  }
  return std::nullopt;
}

Life Exchange::life_of(int peer) {
  const NoCancellation no_cancellation;
  const std::lock_guard lock(mutex_);
  const Clock::time_point now = Clock::now();
  if (now >= next_pulse_) {
    next_pulse_ = now + 250ms;
    switchboard_.check_pulses(now);
  }
  return switchboard_.life_of(peer, now);
}

std::string Exchange::cause_of_death(int peer) {
  const std::lock_guard lock(mutex_);
  return switchboard_.cause_of_death(peer);
}

void Exchange::survey(std::span<const int> peers, Clock::time_point deadline) {
  // No group has this id, but a live peer still answers.
  constexpr std::uint64_t no_group = 0;
  for (const int peer : peers) probe(no_group, peer);
  const auto is_silent = [&](int peer) {
    if (life_of(peer) != Life::alive) return false;
    const std::lock_guard lock(mutex_);
    return parties_[no_group].contacts[peer].probed;
  };
  while (std::any_of(peers.begin(), peers.end(), is_silent) && Clock::now() < deadline) {
    poll();
    std::this_thread::sleep_for(1ms);
  }
}

void Exchange::set_rate(int network, double bytes_per_second) {
  const std::lock_guard lock(mutex_);
  switchboard_.carrier().set_rate(network, bytes_per_second);
}

}  // namespace shoal::detail
