#include "transport/channel_set.hpp"

#include "base/fail.hpp"

namespace shoal::detail {

void throw_wrong_length(int world_rank) {
  fail(ErrorCode::mismatch,
       "a message from rank {} of the job does not have the length that this call implies. Every "
       "rank must make the same call.",
       world_rank);
}

MessageChannel& ChannelSet::open(int peer) {
  const GroupTransport& transport = shared_.transport();
  MessageTransport& messages = transport.net()->messages();
  return *(remote_[peer] = &messages.channel(transport.id(), transport.world_rank(peer), number_));
}

int ChannelSet::pending_remote_reader() {
  for (int peer = 0; peer < std::ssize(remote_); ++peer) {
    if (remote_[peer] != nullptr && remote_[peer]->has_unread_send()) return peer;
  }
  return no_peer;
}

}  // namespace shoal::detail
