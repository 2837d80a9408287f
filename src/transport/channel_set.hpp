// What the engine sends and receives through: one `MessageChannel` to each member of a group.
#pragma once

#include <cstddef>
#include <vector>

#include "transport/channels/shm_channels.hpp"

namespace shoal::detail {

// For a message whose signature is right, but whose length is not.
[[noreturn]] void throw_wrong_length(int world_rank);

// No call waits. For one thread at a time. With `one_host`, the caller knows that no peer is
// remote.
class ChannelSet {
 public:
  // The sizes are as for `ShmChannels`.
  ChannelSet(GroupTransport& transport, int number, std::size_t chunk_bytes,
             std::size_t round_bytes)
      : shared_(transport, number, chunk_bytes, round_bytes),
        number_(number),
        remote_(transport.net() != nullptr ? transport.size() : 0) {}

  // Calls `use` with the peer's channel, whose next message should have `bytes`. The type of a
  // channel through shared memory is known there, so it takes no virtual call.
  template <bool one_host = false, class Use>
  [[gnu::always_inline]] auto with(int peer, std::size_t bytes, Use use) {
    if (!one_host && !remote_.empty() && shared_.transport().is_remote(peer))
      return use(remote(peer));
    ShmChannel channel(shared_, peer, bytes);
    return use(channel);
  }
  // For what only shared memory can do, such as a multicast.
  ShmChannels& shared() { return shared_; }
  MessageChannel& remote(int peer) {
    return remote_[peer] != nullptr ? *remote_[peer] : open(peer);
  }

  // A peer for which `has_unread_send` holds, or `no_peer`.
  template <bool one_host>
  int pending_reader() {
    const int reader = shared_.pending_reader();
    return one_host || reader != no_peer ? reader : pending_remote_reader();
  }
  // Records that the caller has copied a peer's payload from where `peek` gave it.
  void count_copy(int peer, std::size_t bytes) const {
    const GroupTransport& transport = shared_.transport();
    if (!remote_.empty() && transport.is_remote(peer)) transport.net()->count_copy(bytes);
  }

 private:
  MessageChannel& open(int peer);
  int pending_remote_reader();

  ShmChannels shared_;
  int number_;
  std::vector<MessageChannel*> remote_;  // By peer, once used. Empty if no member is remote.
};

}  // namespace shoal::detail
