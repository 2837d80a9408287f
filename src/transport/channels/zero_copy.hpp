// Zero-copy sends, whose readers fetch the payload straight from the user's buffer. A sender that
// fails revokes them at once. tests/model/revoke.pml checks that under weak memory ordering.
#pragma once

#include <span>

#include "transport/channels/send_buffers.hpp"

namespace shoal::detail {

// Has a zero-copy protocol only if the peers can read `data`, and that is faster than a copy.
SendSlot zero_copy_slot(const GroupTransport& transport, const std::byte* data, std::size_t bytes);

// Brackets the reading of the next messages from `peers`. What was read is valid only once
// `confirm` has returned. That or the constructor throws `PeerFailed` if a send was revoked.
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
