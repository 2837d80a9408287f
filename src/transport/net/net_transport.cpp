#include "transport/net/net_transport.hpp"

#include <algorithm>
#include <climits>
#include <thread>

#include "base/interrupt.hpp"
#include "transport/net/departure.hpp"
#include "transport/net/report.hpp"

namespace shoal::detail {
namespace {

using namespace std::chrono_literals;
using Kind = Frame::Kind;

// A sender may start a message while it has less than this outstanding. Small messages count as a
// page, which bounds their number.
constexpr std::uint64_t window = std::uint64_t{1} << 20;
constexpr std::uint64_t credit_for(std::size_t bytes) { return std::max<std::size_t>(bytes, 4096); }

// A larger message takes so many packets that TCP acknowledges it at once on any line.
constexpr std::size_t largest_half_duplex = std::size_t{64} << 10;

// No group has this id, but a live peer still answers a probe of it.
constexpr std::uint64_t no_group = 0;

}  // namespace

NetTransport::NetTransport(std::unique_ptr<NetBackend> backend, int rank, Key key,
                           Addresses addresses, std::vector<int> remote, RankRecord& record,
                           const Settings& settings)
    : doorbell_(record.doorbell),
      teardown_(record.teardown),
      remote_(std::move(remote)),
      timeout_(settings.timeout),
      switchboard_(std::move(backend), rank, key, std::move(addresses), settings.keep_alive,
                   *this) {
  watcher_.emplace([this] { return serve(); });
  exit_hook_.emplace([this] { leave(); });
}

NetTransport::~NetTransport() {
  exit_hook_.reset();
  watcher_.reset();
  leave();
}

void NetTransport::leave() try {
  const NoCancellation no_cancellation;
  std::unique_lock lock(mutex_, std::defer_lock);
  // A signal handler that exits may have interrupted this very thread, with the lock held.
  for (const Clock::time_point limit = Clock::now() + 1s; !lock.try_lock();
       std::this_thread::yield()) {
    if (Clock::now() > limit) return;
  }
  for (Departure departure(switchboard_, remote_, timeout_); departure.advance();) {
    lock.unlock();
    std::this_thread::sleep_for(200us);
    lock.lock();
  }
  switchboard_.backend().stop();
} catch (const std::exception& error) {
  warn(error.what());
}

int NetTransport::serve() {
  const std::lock_guard lock(mutex_);
  if (switchboard_.pump_all()) doorbell_.fence_and_ring();
  return switchboard_.backend().arm();
}

// Reading the line that we expect saves asking which is ready.
void NetTransport::pump(Line* likely) {
  const NoCancellation no_cancellation;
  watcher_->note_poll();
  const bool only_likely = likely != nullptr && likely->is_ready() && ++polls_ % 8 != 0;
  const bool moved = only_likely ? switchboard_.pump(*likely) : switchboard_.pump_all();
  if (moved) doorbell_.fence_and_ring();
}

void NetTransport::poll() {
  const std::lock_guard lock(mutex_);
  pump(nullptr);
}

void NetTransport::open(const ControlBlock& control_block) {
  const std::lock_guard lock(mutex_);
  parties_[control_block.id].control_block = &control_block;
}

bool NetTransport::is_remote(int rank) const {
  return std::binary_search(remote_.begin(), remote_.end(), rank);
}

void NetTransport::retire(const ControlBlock& control_block) {
  const NoCancellation no_cancellation;
  const std::lock_guard lock(mutex_);
  const auto party = parties_.extract(control_block.id);
  std::vector<int> members;
  for (const ControlBlock::Member& member : control_block.members()) {
    if (is_remote(member.world_rank)) members.push_back(member.world_rank);
  }
  std::vector<RetiredGroups::Sent> sent;
  for (const auto& [peer, contact] : party.mapped().contacts) {
    if (contact.messages_sent != MessageCounts{}) sent.push_back({peer, contact.messages_sent});
  }
  retired_.add(control_block, std::move(members), std::move(sent));
}

NetTransport::Channel& NetTransport::find_channel(std::uint64_t group, int peer, int lane) {
  Contact& contact = parties_[group].contacts[peer];
  Channel& channel = contact.channels[lane];
  channel.group = group;
  channel.peer = peer;
  channel.lane = static_cast<std::uint8_t>(lane);
  channel.contact = &contact;
  return channel;
}

NetTransport::Channel& NetTransport::channel(std::uint64_t group, int peer, int lane) {
  const std::lock_guard lock(mutex_);
  return find_channel(group, peer, lane);
}

bool NetTransport::send(Channel& channel, int path, Signature signature, std::span<iovec> pieces) {
  const NoCancellation no_cancellation;
  const std::lock_guard lock(mutex_);
  const auto has_room = [&] {
    if (channel.out == nullptr) channel.out = switchboard_.route(channel.peer, path);
    if (channel.half_duplex != nullptr && !channel.half_duplex->has_backlog())
      channel.half_duplex = nullptr;
    return channel.out != nullptr && channel.out->is_ready() && !channel.out->has_backlog() &&
           channel.half_duplex == nullptr && channel.sent - channel.delivered < window;
  };
  if (!has_room()) {
    pump(channel.out != nullptr && channel.out->has_backlog() ? channel.out : nullptr);
    if (!has_room()) return false;
  }
  std::size_t bytes = 0;
  for (const iovec& piece : pieces.subspan(1)) bytes += piece.iov_len;
  Line* const half_duplex = channel.out->path == 0 && bytes <= largest_half_duplex
                                ? switchboard_.take_turn(channel.peer)
                                : nullptr;
  Line& line = half_duplex != nullptr ? *half_duplex : *channel.out;
  line.send({Kind::data, channel.lane, channel.next_sent++, static_cast<std::uint32_t>(bytes),
             channel.group, channel.acknowledged = channel.taken, signature},
            pieces);
  if (half_duplex == nullptr) {
    channel.queued_until = line.queued();
  } else {
    line.promised = line.queued();
    if (line.has_backlog()) channel.half_duplex = &line;
  }
  channel.sent += credit_for(bytes);
  ++channel.contact->messages_sent.at(line.path);
  return true;
}

bool NetTransport::has_flushed(Channel& channel) {
  const NoCancellation no_cancellation;
  const std::lock_guard lock(mutex_);
  if (channel.out == nullptr) return true;
  Line& out = *channel.out;
  const auto done = [&] {
    return (channel.half_duplex == nullptr || !channel.half_duplex->has_backlog()) &&
           out.has_handed_over(channel.queued_until);
  };
  if (!done()) {
    pump(out.has_backlog() ? &out : nullptr);
    if (!done()) return false;
  }
  out.promised = std::max(out.promised, channel.queued_until);
  return true;
}

// A small message comes on the simplex line if its sender did not have a turn yet.
Line* NetTransport::likely_line(Channel& channel) {
  if (channel.first) return nullptr;
  if (channel.in != nullptr && channel.in->path != 0 && !channel.in->is_half_duplex())
    return channel.in;
  return switchboard_.likely_line(channel.peer,
                                  channel.last_was_small != (++channel.empty_polls % 4 == 2));
}

const Cell* NetTransport::peek(Channel& channel, bool polls) {
  const std::lock_guard lock(mutex_);
  if (!channel.has_next() && polls) pump(likely_line(channel));
  return channel.has_next() ? &channel.first->cell : nullptr;
}

void NetTransport::take(Channel& channel) {
  const std::lock_guard lock(mutex_);
  std::unique_ptr<Parcel> parcel = std::move(channel.first);
  channel.first = std::move(parcel->next);
  ++channel.next_taken;
  channel.empty_polls = 0;
  channel.taken += credit_for(parcel->bytes);
  pool_.give_back(std::move(parcel));
  if (channel.taken - channel.acknowledged < window / 2) return;
  const NoCancellation no_cancellation;
  Line* line = switchboard_.ready_line(channel.peer, network_of(channel.in->path) * max_stripes);
  if (line == nullptr) line = switchboard_.any_line(channel.peer);
  if (line == nullptr) return;
  line->send(
      {Kind::credit, channel.lane, 0, 0, channel.group, channel.acknowledged = channel.taken});
}

void NetTransport::Channel::insert(std::unique_ptr<Parcel> parcel) {
  const auto precedes = [&](const Parcel& other) {
    return static_cast<std::int16_t>(parcel->sequence - other.sequence) < 0;
  };
  std::unique_ptr<Parcel>* link = first && !precedes(*last) ? &last->next : &first;
  while (*link && !precedes(**link)) link = &(*link)->next;
  if (!*link) last = parcel.get();
  parcel->next = std::move(*link);
  *link = std::move(parcel);
}

std::byte* NetTransport::begin(Line& line, const Frame& frame) {
  if (frame.bytes == 0 && frame.kind != Kind::data) return nullptr;
  if (frame.kind == Kind::teardown) return reinterpret_cast<std::byte*>(&line.teardown);
  if (frame.kind == Kind::report) {
    line.report = std::make_unique<Report>();
    return reinterpret_cast<std::byte*>(line.report.get());
  }
  line.parcel = pool_.take(frame.bytes, frame.signature);
  line.parcel->sequence = frame.sequence;
  return line.parcel->payload();
}

void NetTransport::end(Line& line, const Frame& frame) {
  if (frame.kind == Kind::probe) return answer_probe(line.peer, frame.group);
  if (frame.kind == Kind::lost) return take_in_loss(line, frame.group);
  auto found = parties_.find(frame.group);
  if (found == parties_.end() && retired_.contains(frame.group))
    return retired_.take_in(line.peer, frame);
  if (frame.kind == Kind::retired || frame.kind == Kind::retired_too) return;
  if (found == parties_.end()) found = parties_.try_emplace(frame.group).first;
  Party& party = found->second;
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
  // The message that used up the credit may have overtaken this one.
  if (channel.received - channel.taken >= window + Frame::largest_data) return line.close();
  channel.received += credit_for(frame.bytes);
  ++channel.contact->messages_arrived.at(line.path);
  channel.in = &line;
  channel.last_was_small = frame.bytes <= largest_half_duplex;
  channel.insert(std::move(line.parcel));
}

// Two ranks that cannot reach each other must not both stay in the job. The first to say so stays,
// unless the other shares this rank's memory.
void NetTransport::take_in_loss(Line& line, std::uint64_t rank) {
  const int lost = static_cast<int>(std::min<std::uint64_t>(rank, INT_MAX));
  switchboard_.give_up(is_remote(lost) ? lost : line.peer, Wire::State::reported);
}

void NetTransport::answer_probe(int peer, std::uint64_t group) {
  Line* const line = switchboard_.any_line(peer);
  if (line == nullptr) return;
  if (group == no_group) switchboard_.tell_of_losses(peer);
  const Teardown notice = teardown_.load();
  line->send({.kind = Kind::teardown, .bytes = sizeof notice, .group = group}, &notice);
  send_report(*line, group);
}

void NetTransport::send_report(Line& line, std::uint64_t group) {
  Report report{};
  if (const auto party = parties_.find(group);
      party != parties_.end() && party->second.control_block != nullptr) {
    report = report_of(*party->second.control_block);
    report.messages_sent = party->second.contacts[line.peer].messages_sent;
  } else if (retired_.contains(group)) {
    report = retired_.report_for(group, line.peer);
  } else {
    return line.send({.kind = Kind::report, .group = group});
  }
  line.send({.kind = Kind::report, .bytes = sizeof report, .group = group}, &report);
}

void NetTransport::probe(std::uint64_t group, int peer) {
  const NoCancellation no_cancellation;
  const std::lock_guard lock(mutex_);
  Contact& contact = parties_[group].contacts[peer];
  if (contact.probed) return switchboard_.check_descriptors(peer, Clock::now() - contact.probed_at);
  contact.probed_at = Clock::now();
  if (Line* line = switchboard_.any_line(peer)) line->send({.kind = Kind::probe, .group = group});
  contact.probed = true;
}

void NetTransport::announce(const ControlBlock& control_block, std::span<const int> peers) try {
  const NoCancellation no_cancellation;
  const std::lock_guard lock(mutex_);
  for (const int peer : peers) {
    if (peers.size() > max_dialled_for_news && !switchboard_.is_connected(peer)) continue;
    try {
      if (Line* line = switchboard_.any_line(peer)) send_report(*line, control_block.id);
    } catch (const Error&) {
      // No descriptor was free to dial it. Those who are connected need none.
    }
  }
} catch (const std::exception&) {
  // Those who wait for us will ask.
}

std::unique_ptr<Report> NetTransport::take_report(std::uint64_t group, int peer) {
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
                        switchboard_.liveness_of(peer, Clock::now()) != Liveness::alive;
  return believed ? std::move(contact.report) : nullptr;
}

std::optional<Teardown> NetTransport::take_teardown(std::uint64_t group, int peer) {
  const std::lock_guard lock(mutex_);
  return std::exchange(parties_[group].contacts[peer].teardown, std::nullopt);
}

bool NetTransport::was_absent_after(std::uint64_t group, int peer, int gone) {
  const std::lock_guard lock(mutex_);
  return parties_[group].contacts[peer].absent_at > switchboard_.ended_at(gone);
}

std::optional<Signature> NetTransport::unread(std::uint64_t group, int peer) {
  const std::lock_guard lock(mutex_);
  for (const auto& [lane, channel] : parties_[group].contacts[peer].channels) {
    if (channel.has_next() && !is_point_to_point(channel.first->cell.signature.collective()))
      return channel.first->cell.signature;
  }
  return std::nullopt;
}

Liveness NetTransport::liveness_of(int peer) {
  const NoCancellation no_cancellation;
  const std::lock_guard lock(mutex_);
  const Clock::time_point now = Clock::now();
  if (now >= next_pulse_) {
    next_pulse_ = now + pulse_period;
    switchboard_.check_pulses(now);
  }
  return switchboard_.liveness_of(peer, now);
}

std::string NetTransport::cause_of_death(int peer) {
  const std::lock_guard lock(mutex_);
  return switchboard_.cause_of_death(peer);
}

Evidence NetTransport::evidence_of(int peer) {
  const std::lock_guard lock(mutex_);
  return switchboard_.evidence_of(peer);
}

void NetTransport::survey(std::span<const int> peers, Clock::time_point deadline) {
  for (const int peer : peers) probe(no_group, peer);
  const auto is_undecided = [&](int peer) {
    if (liveness_of(peer) != Liveness::alive) return false;
    const std::lock_guard lock(mutex_);
    const Contact& contact = parties_[no_group].contacts[peer];
    if (contact.probed) switchboard_.check_descriptors(peer, Clock::now() - contact.probed_at);
    return contact.probed || switchboard_.has_ended(peer);
  };
  while (std::any_of(peers.begin(), peers.end(), is_undecided) && Clock::now() < deadline) {
    check_interrupt();
    poll();
    std::this_thread::sleep_for(1ms);
  }
  const NoCancellation no_cancellation;
  const std::lock_guard lock(mutex_);
  for (const int peer : peers) switchboard_.tell_of_losses(peer);
}

void NetTransport::set_rate(int network, double bytes_per_second) {
  const std::lock_guard lock(mutex_);
  switchboard_.backend().set_rate(network, bytes_per_second);
}

}  // namespace shoal::detail
