#include "transport/ucx/channel_table.hpp"

#include <utility>

namespace shoal::detail::ucx {

ChannelTable::Channel& ChannelTable::channel(std::uint64_t group, int peer, int channel_set) {
  // So that `enqueue` never throws.
  if (queued_.capacity() == channel_count_) queued_.reserve(2 * channel_count_ + 1);
  Group& record = groups_[group];
  const auto [found, is_new] =
      record.peers[peer].try_emplace(channel_set, group, peer, channel_set, buffers_);
  if (is_new) ++channel_count_;
  if (is_new && record.is_withdrawn) found->second.withdraw();
  return found->second;
}

bool ChannelTable::withdraw(std::uint64_t group) {
  const auto found = groups_.find(group);
  if (found == groups_.end() || std::exchange(found->second.is_withdrawn, true)) return false;
  Group& record = found->second;
  Worker* const worker = links_.worker();
  bool was_busy = false;
  for (auto& [peer, channels] : record.peers) {
    for (auto& [set, channel] : channels) {
      was_busy |= channel.is_busy();
      channel.discard_descriptors(worker);
      channel.withdraw();
    }
  }
  if (was_busy && worker != nullptr && worker->uses_buffers_of(group)) links_.restart();
  return was_busy;
}

bool ChannelTable::retire(std::uint64_t group) {
  if (!groups_.contains(group)) return false;
  const bool was_busy = withdraw(group);
  const auto record = groups_.extract(group);
  for (auto& [peer, channels] : record.mapped().peers) {
    channel_count_ -= channels.size();
    for (auto& [set, channel] : channels) {
      if (channel.is_queued) std::erase(queued_, &channel);
    }
  }
  return was_busy;
}

std::optional<Signature> ChannelTable::unread(std::uint64_t group, int peer) {
  const auto found = groups_.find(group);
  if (found == groups_.end() || !found->second.peers.contains(peer)) return std::nullopt;
  for (const auto& [set, channel] : found->second.peers.at(peer)) {
    const std::optional<Signature> signature = channel.next_signature();
    if (signature && !is_point_to_point(signature->collective())) return signature;
  }
  return std::nullopt;
}

MessageCounts ChannelTable::counts(std::uint64_t group, int peer,
                                   std::uint64_t (ChannelState::*count)() const) const {
  MessageCounts counts{};
  const auto found = groups_.find(group);
  if (found == groups_.end() || !found->second.peers.contains(peer)) return counts;
  for (const auto& [set, channel] : found->second.peers.at(peer))
    counts.at(set) = (channel.*count)();
  return counts;
}

void ChannelTable::enqueue(Channel& channel) {
  if (channel.is_queued || !channel.has_work()) return;
  queued_.push_back(&channel);
  channel.is_queued = true;
}

bool ChannelTable::on_message(const Header& header, Payload payload) {
  if (header.channel_set >= max_channel_sets) {
    links_.reject(header.source);
    return false;
  }
  if (!groups_.contains(header.group)) {
    if (!header.has_payload()) return false;
    if (control_.is_too_late(header.group, header.source, header.signature)) {
      late_messages_.push_back(header);
      return false;
    }
  }
  Channel& channel = this->channel(header.group, header.source, header.channel_set);
  const ChannelState::Verdict verdict = channel.on_message(header, payload);
  if (verdict == ChannelState::Verdict::invalid) links_.reject(header.source);
  enqueue(channel);
  return verdict == ChannelState::Verdict::kept;
}

void ChannelTable::on_finished(const Operation& operation) {
  const Header& header = operation.header;
  if (!header.is_rendezvous()) return;
  const auto group = groups_.find(header.group);
  if (group == groups_.end()) return;
  Channel& channel = group->second.peers.at(operation.peer).at(header.channel_set);
  channel.on_finished(operation);
  enqueue(channel);
}

template <class Action>
void ChannelTable::for_each_channel_to(int peer, Action action) {
  for (auto& [id, group] : groups_) {
    const auto found = group.peers.find(peer);
    if (found == group.peers.end()) continue;
    for (auto& [set, channel] : found->second) action(channel);
  }
}

void ChannelTable::on_closing(int peer, Worker* worker) {
  for_each_channel_to(peer, [&](Channel& channel) { channel.discard_descriptors(worker); });
}

void ChannelTable::on_closed(int peer) {
  for_each_channel_to(peer, [&](Channel& channel) {
    channel.rewind();
    enqueue(channel);
  });
}

void ChannelTable::pump() {
  for (std::size_t index = 0; index < queued_.size();) {
    Channel& channel = *queued_[index];
    const int peer = channel.peer();
    if (const std::optional<Header> header = links_.connect(peer)) {
      channel.pump(*links_.worker(), *header);
    } else if (!links_.has_ended(peer)) {
      ++index;
      continue;
    }
    channel.is_queued = false;
    queued_[index] = queued_.back();
    queued_.pop_back();
  }
  // If an answer is lost with its endpoint, the message comes again.
  for (const Header& late : std::exchange(late_messages_, {})) {
    std::optional<Header> answer = links_.connect(late.source);
    if (!answer) continue;
    answer->group = late.group;
    answer->channel_set = late.channel_set;
    answer->status.arrived = late.sequence + 1;
    links_.worker()->send(late.source, *answer, {}, {});
  }
}

bool ChannelTable::advance() {
  bool has_changed = false;
  do {
    has_changed |= links_.maintain();
    pump();
  } while (links_.needs_maintenance());
  return has_changed;
}

}  // namespace shoal::detail::ucx
