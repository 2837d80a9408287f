// Zero-copy sends, whose readers fetch the payload straight from the user's buffer. A sender that
// fails revokes them at once. tests/model/revoke.pml checks that under weak memory ordering.
#pragma once

#include <span>
#include <vector>

#include "transport/channels/send_buffers.hpp"

namespace shoal::detail {

// The sender's side: which buffers peers can read, and whether they have finished.
class ZeroCopySends {
 public:
  explicit ZeroCopySends(int peers) : last_send_(peers) {}

  // Has a zero-copy protocol only if the peers can read `data`, and that is faster than a copy.
  static SendSlot slot_for(const GroupTransport& transport, const std::byte* data,
                           std::size_t bytes);
  // Records that the next message to `peers` is zero-copy.
  void add(const ChannelTable& channels, std::span<const int> peers) {
    for (const int peer : peers) last_send_[peer] = channels[peer].sent() + 1;
  }
  bool are_read(ChannelTable& channels, int peer) const {
    return channels.delivered(peer, last_send_[peer]);
  }

 private:
  std::vector<std::uint64_t> last_send_;  // By peer: the message's number in the channel.
};

// The reader's side. It brackets the reading of the next messages from `peers`, which is valid only
// once `confirm` has returned. That or the constructor throws `PeerFailed` if a send was revoked.
class ZeroCopyRead {
 public:
  ZeroCopyRead(const ChannelTable& channels, std::span<const int> peers);
  ZeroCopyRead(const ZeroCopyRead&) = delete;
  ZeroCopyRead& operator=(const ZeroCopyRead&) = delete;
  ~ZeroCopyRead() { toggle_reading(); }
  void confirm() const;

 private:
  bool is_revoked() const;
  void toggle_reading() const;

  const ChannelTable& channels_;
  std::span<const int> peers_;
};

}  // namespace shoal::detail
