#include "moe/messages.hpp"

#include <algorithm>
#include <cstring>

namespace shoal::detail {

int MessageSender::send(RowChannels& channels, Hop hop, std::span<const int> peers,
                        std::size_t bytes, PayloadWriter write) {
  const bool is_remote = channels.is_remote(peers.front());
  const std::size_t largest = channels.largest_message();
  if (!is_remote && bytes <= largest) return channels.multicast(hop, peers, bytes, write);
  if (!is_buffered_) {
    write(buffer_.reserve(bytes));
    is_buffered_ = true;
    sent_bytes_ = 0;
  }
  while (sent_bytes_ < bytes) {
    const std::span fragment(buffer_.data() + sent_bytes_, std::min(bytes - sent_bytes_, largest));
    if (is_remote) {
      if (!channels.send(peers.front(), fragment)) return peers.front();
    } else {
      const auto copy = [&](std::byte* to) { std::memcpy(to, fragment.data(), fragment.size()); };
      const int blocker = channels.multicast(hop, peers, fragment.size(), copy);
      if (blocker != RowChannels::sent) return blocker;
    }
    sent_bytes_ += fragment.size();
  }
  is_buffered_ = false;
  return RowChannels::sent;
}

void MessageReceiver::expect(Hop hop, int peer, std::size_t bytes) {
  hop_ = hop;
  peer_ = peer;
  bytes_ = bytes;
  arrived_bytes_ = 0;
  message_ = nullptr;
}

const std::byte* MessageReceiver::poll(RowChannels& channels) {
  if (message_ != nullptr) return message_;
  const std::size_t largest = channels.largest_message();
  if (bytes_ <= largest) return message_ = channels.peek(hop_, peer_, bytes_);
  std::byte* const whole = buffer_.reserve(bytes_);
  while (arrived_bytes_ < bytes_) {
    const std::size_t length = std::min(bytes_ - arrived_bytes_, largest);
    const std::byte* const fragment = channels.peek(hop_, peer_, length);
    if (fragment == nullptr) return nullptr;
    std::memcpy(whole + arrived_bytes_, fragment, length);
    channels.take(hop_, peer_, length);
    arrived_bytes_ += length;
  }
  return message_ = whole;
}

void MessageReceiver::release(RowChannels& channels) const {
  if (arrived_bytes_ == 0) channels.take(hop_, peer_, bytes_);
}

}  // namespace shoal::detail
