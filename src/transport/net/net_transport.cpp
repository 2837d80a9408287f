#include "transport/net/net_transport.hpp"

#include <algorithm>
#include <thread>

#include "base/log.hpp"
#include "transport/net/graceful_shutdown.hpp"

namespace shoal::detail {
namespace {

using namespace std::chrono_literals;

// A sender may start a message while it has less credit than this in use. A small message counts as
// a page, which bounds their number.
constexpr std::uint64_t credit_window = std::uint64_t{1} << 20;
constexpr std::uint64_t credit_for(std::size_t bytes) { return std::max<std::size_t>(bytes, 4096); }

// A larger message takes so many packets that TCP acknowledges it at once on any connection.
constexpr std::size_t largest_half_duplex = std::size_t{64} << 10;

}  // namespace

NetTransport::NetTransport(std::unique_ptr<NetBackend> backend, int rank, Key key,
                           Addresses addresses, std::vector<int> remote, RankRecord& record,
                           const Settings& settings)
    : doorbell_(record.doorbell),
      teardown_(record.teardown),
      remote_(std::move(remote)),
      timeout_(settings.timeout),
      connections_(std::move(backend), rank, key, std::move(addresses), settings.keep_alive,
                   *this) {
  progress_thread_.emplace([this] { return progress_in_background(); });
  exit_hook_.emplace([this] { shut_down(); });
}

NetTransport::~NetTransport() {
  exit_hook_.reset();
  progress_thread_.reset();
  shut_down();
}

void NetTransport::shut_down() try {
  const NoCancellation no_cancellation;
  std::unique_lock lock(mutex_, std::defer_lock);
  // A signal handler that exits may have interrupted this very thread, with the lock held.
  for (const Clock::time_point limit = Clock::now() + 1s; !lock.try_lock();
       std::this_thread::yield()) {
    if (Clock::now() > limit) return;
  }
  for (GracefulShutdown shutdown(connections_, remote_, timeout_); shutdown.advance();) {
    lock.unlock();
    std::this_thread::sleep_for(200us);
    lock.lock();
  }
  connections_.backend().stop();
} catch (const std::exception& error) {
  warn(error.what());
}

int NetTransport::progress_in_background() {
  const std::lock_guard lock(mutex_);
  if (connections_.progress_all()) doorbell_.fence_and_ring();
  return connections_.backend().arm();
}

// Reading only the `likely` connection saves the system call that asks which are ready.
void NetTransport::progress(PeerConnection* likely) {
  const NoCancellation no_cancellation;
  progress_thread_->note_poll();
  const bool only_likely = likely != nullptr && likely->is_ready() && ++polls_ % 8 != 0;
  const bool moved = only_likely ? connections_.progress(*likely) : connections_.progress_all();
  if (moved) doorbell_.fence_and_ring();
}

void NetTransport::poll() {
  const std::lock_guard lock(mutex_);
  progress(nullptr);
}

void NetTransport::open(const ControlBlock& control_block) {
  const std::lock_guard lock(mutex_);
  groups_[control_block.id].control_block = &control_block;
}

bool NetTransport::is_remote(int rank) const { return std::ranges::binary_search(remote_, rank); }

void NetTransport::retire(const ControlBlock& control_block) {
  const NoCancellation no_cancellation;
  const std::lock_guard lock(mutex_);
  const auto net_group = groups_.extract(control_block.id);
  std::vector<int> members;
  for (const ControlBlock::Member& member : control_block.members()) {
    if (is_remote(member.world_rank)) members.push_back(member.world_rank);
  }
  std::vector<RetiredGroups::SentCounts> sent;
  for (const auto& [peer, net_peer] : net_group.mapped().peers) {
    if (net_peer.messages_sent != MessageCounts{}) sent.push_back({peer, net_peer.messages_sent});
  }
  retired_.add(control_block, std::move(members), std::move(sent));
}

NetChannel& NetTransport::find_channel(std::uint64_t group, int peer, int channel_set) {
  NetPeer& net_peer = groups_[group].peers[peer];
  NetChannel& channel = net_peer.channels[channel_set];
  channel.group = group;
  channel.peer = peer;
  channel.channel_set = static_cast<std::uint8_t>(channel_set);
  channel.net_peer = &net_peer;
  return channel;
}

NetChannel& NetTransport::channel(std::uint64_t group, int peer, int channel_set) {
  const std::lock_guard lock(mutex_);
  return find_channel(group, peer, channel_set);
}

bool NetTransport::send(NetChannel& channel, int path, Signature signature,
                        std::span<iovec> pieces) {
  const NoCancellation no_cancellation;
  const std::lock_guard lock(mutex_);
  const auto has_room = [&] {
    if (channel.out == nullptr) channel.out = connections_.connection_to(channel.peer, path);
    if (channel.half_duplex != nullptr && !channel.half_duplex->has_backlog())
      channel.half_duplex = nullptr;
    return channel.out != nullptr && channel.out->is_ready() && !channel.out->has_backlog() &&
           channel.half_duplex == nullptr && channel.sent - channel.delivered < credit_window;
  };
  if (!has_room()) {
    progress(channel.out != nullptr && channel.out->has_backlog() ? channel.out : nullptr);
    if (!has_room()) return false;
  }
  std::size_t bytes = 0;
  for (const iovec& piece : pieces.subspan(1)) bytes += piece.iov_len;
  PeerConnection* const half_duplex = channel.out->path == 0 && bytes <= largest_half_duplex
                                          ? connections_.claim_half_duplex(channel.peer)
                                          : nullptr;
  PeerConnection& connection = half_duplex != nullptr ? *half_duplex : *channel.out;
  connection.send({Frame::Kind::data, channel.channel_set, channel.next_sent++,
                   static_cast<std::uint32_t>(bytes), channel.group,
                   channel.acknowledged = channel.taken, signature},
                  pieces);
  if (half_duplex == nullptr) {
    channel.queued_until = connection.queued();
  } else {
    connection.committed = connection.queued();
    if (connection.has_backlog()) channel.half_duplex = &connection;
  }
  channel.sent += credit_for(bytes);
  ++channel.net_peer->messages_sent.at(connection.path);
  return true;
}

bool NetTransport::has_flushed(NetChannel& channel) {
  const NoCancellation no_cancellation;
  const std::lock_guard lock(mutex_);
  if (channel.out == nullptr) return true;
  PeerConnection& out = *channel.out;
  const auto done = [&] {
    return (channel.half_duplex == nullptr || !channel.half_duplex->has_backlog()) &&
           out.has_handed_over(channel.queued_until);
  };
  if (!done()) {
    progress(out.has_backlog() ? &out : nullptr);
    if (!done()) return false;
  }
  out.committed = std::max(out.committed, channel.queued_until);
  return true;
}

// Even a small message comes on the simplex connection if its sender held no half-duplex one, so
// every fourth poll tries the other kind.
PeerConnection* NetTransport::likely_connection(NetChannel& channel) {
  if (channel.first) return nullptr;
  if (channel.in != nullptr && channel.in->path != 0 && !channel.in->is_half_duplex())
    return channel.in;
  return connections_.likely_connection(channel.peer,
                                        channel.last_was_small != (++channel.empty_polls % 4 == 2));
}

const Cell* NetTransport::peek(NetChannel& channel, bool polls) {
  const std::lock_guard lock(mutex_);
  if (!channel.has_next() && polls) progress(likely_connection(channel));
  return channel.has_next() ? &channel.first->cell : nullptr;
}

void NetTransport::take(NetChannel& channel) {
  const std::lock_guard lock(mutex_);
  std::unique_ptr<RecvBuffer> buffer = std::move(channel.first);
  channel.first = std::move(buffer->next);
  ++channel.next_taken;
  channel.empty_polls = 0;
  channel.taken += credit_for(buffer->bytes);
  pool_.give_back(std::move(buffer));
  if (channel.taken - channel.acknowledged < credit_window / 2) return;
  const NoCancellation no_cancellation;
  PeerConnection* connection =
      connections_.ready_connection(channel.peer, network_of(channel.in->path) * max_stripes);
  if (connection == nullptr) connection = connections_.connection_to(channel.peer, 0);
  if (connection == nullptr) return;
  connection->send({Frame::Kind::credit, channel.channel_set, 0, 0, channel.group,
                    channel.acknowledged = channel.taken});
}

void NetChannel::insert(std::unique_ptr<RecvBuffer> buffer) {
  const auto precedes = [&](const RecvBuffer& other) {
    return static_cast<std::int16_t>(buffer->sequence - other.sequence) < 0;
  };
  std::unique_ptr<RecvBuffer>* link = first && !precedes(*last) ? &last->next : &first;
  while (*link && !precedes(**link)) link = &(*link)->next;
  if (!*link) last = buffer.get();
  buffer->next = std::move(*link);
  *link = std::move(buffer);
}

std::byte* NetTransport::on_header(PeerConnection& connection, const Frame& frame) {
  if (frame.bytes == 0 && frame.kind != Frame::Kind::data) return nullptr;
  if (frame.kind == Frame::Kind::teardown)
    return reinterpret_cast<std::byte*>(&connection.teardown);
  if (frame.kind == Frame::Kind::snapshot) {
    connection.snapshot = std::make_unique<StatusSnapshot>();
    return reinterpret_cast<std::byte*>(connection.snapshot.get());
  }
  connection.buffer = pool_.take(frame.bytes, frame.signature);
  connection.buffer->sequence = frame.sequence;
  return connection.buffer->payload();
}

void NetTransport::on_frame(PeerConnection& connection, const Frame& frame) {
  if (frame.kind == Frame::Kind::probe) return answer_probe(connection.peer, frame.group);
  if (frame.kind == Frame::Kind::lost_peer) return on_lost_peer(connection, frame.group);
  const auto found = groups_.find(frame.group);
  if (found == groups_.end() && retired_.contains(frame.group))
    return retired_.on_frame(connection.peer, frame);
  if (frame.kind == Frame::Kind::retired || frame.kind == Frame::Kind::retired_ack) return;
  NetGroup& net_group = found != groups_.end() ? found->second : groups_[frame.group];
  if (frame.kind == Frame::Kind::teardown) {
    net_group.peers[connection.peer].teardown = connection.teardown;
    return;
  }
  if (frame.kind == Frame::Kind::snapshot)
    return on_snapshot(net_group.peers[connection.peer], connection, frame);
  NetChannel& channel = find_channel(frame.group, connection.peer, frame.channel_set);
  channel.delivered = std::clamp(frame.taken, channel.delivered, channel.sent);
  if (frame.kind != Frame::Kind::data) return;
  // A peer must respect its credit. The slack is for a later message that has overtaken this one.
  if (channel.received - channel.taken >= credit_window + Frame::largest_data)
    return connection.close();
  channel.received += credit_for(frame.bytes);
  ++channel.net_peer->messages_arrived.at(connection.path);
  channel.in = &connection;
  channel.last_was_small = frame.bytes <= largest_half_duplex;
  channel.insert(std::move(connection.buffer));
}

void NetTransport::set_rate(int network, double bytes_per_second) {
  const std::lock_guard lock(mutex_);
  connections_.backend().set_rate(network, bytes_per_second);
}

}  // namespace shoal::detail
