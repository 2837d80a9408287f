// The control plane of a rank whose job spans hosts. Over TCP, it tells which peers live, and
// shares the status of groups. The groups' messages go through its `MessageTransport`.
//
// Locks are taken in this order: those of a transport other than TCP, a peer's, and then one that
// guards a table. None of the last kind is held across a system call.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <unordered_map>

#include "base/process.hpp"
#include "transport/net/retired_groups.hpp"
#include "transport/net/status_relay.hpp"
#include "transport/shm/control_block.hpp"
#include "transport/tcp/transport.hpp"

namespace shoal::detail {

// Makes a transport to carry the messages in TCP's place. The doorbell is the rank's.
using MakeMessageTransport =
    std::function<std::unique_ptr<MessageTransport>(ControlPlane&, Doorbell&)>;

// Peers are world ranks. No call waits, unless it says so. Any thread may use it.
class NetTransport final : private FrameHandler<PeerConnection>, private ControlPlane {
 public:
  // `remote` lists, sorted, the ranks that only the network reaches. `record` is this rank's, and
  // its doorbell rings whenever anything moves. With its `allocator`, it serves `shoal status`.
  NetTransport(std::unique_ptr<NetBackend> backend, int rank, Key key, Addresses addresses,
               std::vector<int> remote, RankRecord& record, const Settings& settings,
               const MakeMessageTransport& make_messages = nullptr,
               ShmAllocator* allocator = nullptr);
  // Waits until what was sent has reached the other hosts. The process's exit does the same.
  ~NetTransport();

  MessageTransport& messages() const { return *messages_; }
  // Peers can ask about the group from `open` on. After `retire`, its channels are gone.
  void open(const ControlBlock& control_block);
  void retire(const ControlBlock& control_block);
  // Takes in both the messages and the status that have come.
  void poll();
  void before_sleep();
  void set_rate(int network, double bytes_per_second);

  // The engine reports the payloads that it had to copy out of a receive buffer.
  void count_copy(std::size_t bytes) { copied_bytes_.fetch_add(bytes, std::memory_order_relaxed); }
  // Those, and what the transport has copied itself.
  std::uint64_t copied_bytes() const { return copied_bytes_ + messages_->copied_bytes(); }

  // The rest is in net_status.cpp. `probe` asks a peer for its status in a group.
  void probe(std::uint64_t group, int peer);
  // Sends this rank's status to the members without their asking.
  void push_snapshot(const ControlBlock& control_block, std::span<const int> peers);
  // Gives out the peer's newest snapshot once, and only after its earlier messages have arrived.
  std::unique_ptr<StatusSnapshot> take_snapshot(std::uint64_t group, int peer);
  // Whether the peer has said that it had not created the group, at a time after rank `gone` ended.
  bool was_absent_after(std::uint64_t group, int peer, int gone);
  // Gives out, once, the notice in the peer's last answer to a probe of this group.
  std::optional<Teardown> take_teardown(std::uint64_t group, int peer);

  Liveness liveness_of(int peer);
  std::string cause_of_death(int peer);
  Evidence evidence_of(int peer);
  // Waits until each peer has answered a probe or is known to be gone, or for the deadline. Those
  // that answer learn whom this rank presumes dead, and presume the same, so that all agree.
  void survey(std::span<const int> peers, Clock::time_point deadline);

 private:
  // What is known of one remote peer in one group.
  struct NetPeer {
    std::unique_ptr<StatusSnapshot> snapshot;
    std::optional<Teardown> teardown;
    bool probed = false;  // A probe awaits its answer.
    Clock::time_point probed_at;
    Clock::time_point absent_at;  // At this time or later, the peer had not created the group.
  };
  struct NetGroup {
    const ControlBlock* control_block = nullptr;
    std::unordered_map<int, NetPeer> peers;
  };
  // A frame that cannot be handled under its sender's lock.
  struct DeferredFrame {
    int peer;
    Frame frame;
    std::vector<std::byte> payload;
  };

  void send_blob(int peer, std::span<const std::byte> blob) override;
  bool has_ended(int peer) const override { return connections_.has_ended(peer); }
  void report_unreachable(int peer) override;
  bool is_too_late(std::uint64_t group, int peer, Signature signature) override;

  void on_header(PeerConnection& connection, const Frame& frame) override;
  void on_frame(PeerConnection& connection, const Frame& frame) override;
  void on_retired(int peer, const Frame& frame);
  void handle_deferred_frames();
  void handle(const DeferredFrame& deferred);
  bool is_remote(int rank) const;
  void shut_down();

  void on_status(PeerConnection& connection, const Frame& frame);
  void on_lost_peer(int reporter, std::uint64_t rank);
  void answer_probe(int peer, std::uint64_t group);
  std::optional<StatusSnapshot> snapshot_for(int peer, std::uint64_t group);
  void send_snapshot(int peer, std::uint64_t group);
  bool awaits_answer(std::uint64_t group, int peer);

  const SharedTeardown& teardown_;
  std::vector<int> remote_;
  Seconds timeout_;
  ConnectionManager connections_;
  std::unique_ptr<StatusRelay> relay_;
  ConnectionPoller poller_;

  std::mutex mutex_;  // Guards the next three.
  std::unordered_map<std::uint64_t, NetGroup> groups_;
  RetiredGroups retired_{connections_};
  std::deque<DeferredFrame> deferred_;
  std::atomic<int> unhandled_frames_{0};
  std::atomic<bool> is_handling_frame_{false};
  std::atomic<std::uint64_t> copied_bytes_{0};

  TcpTransport tcp_;
  std::unique_ptr<MessageTransport> other_;
  MessageTransport* messages_;  // One of those two.
  std::optional<ExitHook> exit_hook_;
};

}  // namespace shoal::detail
