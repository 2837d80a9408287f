// A rank's channels over UCX, and the passing of messages between them and the links.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <unordered_map>
#include <vector>

#include "transport/ucx/channel_state.hpp"
#include "transport/ucx/links.hpp"

namespace shoal::detail::ucx {

// For one thread at a time.
class ChannelTable final : private LinkHandler {
 public:
  struct Channel : ChannelState {
    using ChannelState::ChannelState;
    bool is_queued = false;
  };

  // `events` is as for `Links`.
  ChannelTable(int rank, ControlPlane& control, int events)
      : control_(control), links_(rank, control, *this, events) {}

  Links& links() { return links_; }
  std::uint64_t copied_bytes() const { return buffers_.copied_bytes; }

  // These are as in `MessageTransport`. `withdraw` says whether it used UCX.
  Channel& channel(std::uint64_t group, int peer, int channel_set);
  bool withdraw(std::uint64_t group);
  bool retire(std::uint64_t group);
  std::optional<Signature> unread(std::uint64_t group, int peer);
  // One of `ChannelState`'s counts, for each channel set.
  MessageCounts counts(std::uint64_t group, int peer,
                       std::uint64_t (ChannelState::*count)() const) const;

  // Has the next `advance` do whatever work the channel has.
  void enqueue(Channel& channel);
  // Does all that needs no poll. Returns whether a waiting thread may have anything new to see.
  bool advance();

 private:
  using Channels = std::map<int, Channel>;  // By channel set.
  struct Group {
    std::map<int, Channels> peers;
    bool is_withdrawn = false;
  };

  bool on_message(const Header& header, Payload payload) override;
  void on_finished(const Operation& operation) override;
  void on_closing(int peer, Worker* worker) override;
  void on_closed(int peer) override;

  template <class Action>
  void for_each_channel_to(int peer, Action action);
  void pump();

  ControlPlane& control_;
  Buffers buffers_;
  std::unordered_map<std::uint64_t, Group> groups_;
  std::size_t channel_count_ = 0;
  std::vector<Channel*> queued_;
  std::vector<Header> late_messages_;  // For groups that are retired here. Each awaits an answer.
  Links links_;
};

}  // namespace shoal::detail::ucx
