// One rank's shared-memory channels of one set, by peer. Each is opened and connected on first use.
#pragma once

#include <cstdint>
#include <vector>

#include "transport/group_transport.hpp"
#include "transport/shm/channel.hpp"

namespace shoal::detail {

// Thrown on finding that a peer cannot go on. The members' control blocks say why.
struct PeerFailed {};

class ChannelTable {
 public:
  ChannelTable(GroupTransport& transport, int number)
      : transport_(transport), number_(number), entries_(transport.size()) {}

  GroupTransport& transport() const { return transport_; }
  int number() const { return number_; }

  // A remote peer's entry is never used.
  Channel& operator[](int peer) { return entries_[peer]; }
  const Channel& operator[](int peer) const { return entries_[peer]; }
  // False until the peer has opened its half.
  bool connect(int peer);
  // As the methods of `Channel`, but these open and connect it if need be.
  bool has_room(int peer) {
    Channel& channel = entries_[peer];
    if (!channel.is_open()) open(peer);
    return channel.has_room() || (!channel.is_connected() && connect(peer) && channel.has_room());
  }
  bool delivered(int peer, std::uint64_t count) {
    Channel& channel = entries_[peer];
    return channel.delivered(count) ||
           (!channel.is_connected() && connect(peer) && channel.delivered(count));
  }

 private:
  void open(int peer);

  GroupTransport& transport_;
  int number_;
  std::vector<Channel> entries_;
};

}  // namespace shoal::detail
