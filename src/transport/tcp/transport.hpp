// The table of a rank's TCP channels, which share its connections with the control plane.
#pragma once

#include <map>
#include <mutex>
#include <utility>

#include "transport/tcp/channel.hpp"

namespace shoal::detail {

class TcpTransport final : public MessageTransport {
 public:
  TcpTransport(ConnectionManager& connections, ConnectionPoller& poller, ControlPlane& control)
      : resources_{connections, poller}, control_(control) {}

  MessageChannel& channel(std::uint64_t group, int peer, int channel_set) override;
  void withdraw(std::uint64_t group) override;
  void retire(std::uint64_t group) override;
  void poll() override { resources_.poller.poll(ConnectionManager::IfBusy::skip); }
  void before_sleep() override { resources_.poller.before_sleep(); }
  std::optional<Signature> unread(std::uint64_t group, int peer) override;
  MessageCounts messages_sent(std::uint64_t group, int peer) override;
  MessageCounts messages_arrived(std::uint64_t group, int peer) override;
  std::uint64_t copied_bytes() const override { return resources_.copied_bytes; }

  // As `FrameHandler`, for data and credit frames. The caller holds the peer's lock.
  void on_header(PeerConnection& connection, const Frame& frame);
  void on_frame(PeerConnection& connection, const Frame& frame);
  bool can_lock(Clock::time_point deadline) { return can_lock_by(mutex_, deadline); }

 private:
  // One peer in one group. That peer's lock guards it.
  struct Member {
    std::map<int, TcpChannel> channels;
    PathCounts counts;
  };

  // These four need the peer's lock.
  Member* find(std::uint64_t group, int peer);
  Member& add(std::uint64_t group, int peer);
  void remove(std::uint64_t group, int peer);
  TcpChannel& channel_of(Member& member, std::uint64_t group, int peer, int channel_set);
  // The group's first recorded peer after `peer`, or `no_peer`.
  int peer_after(std::uint64_t group, int peer);

  TcpResources resources_;
  ControlPlane& control_;
  std::mutex mutex_;  // Guards only the table's structure.
  std::map<std::pair<std::uint64_t, int>, Member> members_;
};

}  // namespace shoal::detail
